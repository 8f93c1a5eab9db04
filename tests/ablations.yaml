# Each fast path, on the workload where it gains the most.
ablations:
  oneDNN: {replace: engine.matmul.ONEDNN, by: false, workload: &short "Short prompts, answer and score"}
  the last MLP at wanted tokens only:
    {replace: engine.backbone.WantedOnly, by: same, workload: &squad "SQuAD, answer and score", ensemble: default-ordinary}
  speculative drafts: {replace: inference.decoding.CHEAP_ROWS, by: 0, workload: *squad, ensemble: fast}
  the trunk: {replace: ensemble.roster.blocks_in_common, by: zero, workload: *short, ensemble: fast, examples: 24}
  scoring while decoding:
    {replace: inference.decoding.SCORE_WHILE_ALIKE, by: false, workload: &many "Many short prompts, few members"}
  sparse attention: {replace: engine.attention.cpu.PATH_COST, by: 1000000, workload: *squad, ensemble: fast}
  padded adapter matmuls:
    {replace: engine.forward_context.PADDED_UP_TO, by: 0, workload: "Short prompts, one at a time"}
  masked adapter matmuls:
    {replace: engine.lora.MASKED_RANKS, by: 0, workload: "SQuAD, training", ensemble: fast, examples: 8}
  GELU by sigmoid: {replace: engine.gelu.BY_SIGMOID, by: false, workload: *squad, ensemble: fast}
  cutting an encoder's passes:
    {replace: engine.encoding.corpus.PASS_COST, by: 1000000, workload: "Classifier, training", examples: 64}
  batches by length:
    {replace: training.heads.SORTED_BATCHES, by: 1, workload: "Regressor, training", examples: 160}
  discarding mapped pages:
    {replace: engine.loading.memory.CAN_DISCARD, by: false, workload: *short, memory: true}
  repacking outside the heap:
    {replace: engine.loading.precision._contiguous, by: "torch:Tensor.contiguous", workload: "Short prompts, one at a time", memory: true}
  small caches of compiled matmuls:
    {replace: engine.matmul.CACHE_LIMITS, by: {}, workload: *squad, ensemble: fast, examples: 48, memory: true}
  members' weights as views of the stack:
    {replace: engine.stack.Stack.deduplicated, by: same, workload: "Many members", examples: 10, memory: true}
  smaller batches for many members:
    {replace: inference.runner.LEAST_SHARE, by: 1, workload: "Many members", examples: 10, memory: true}
  batches of 52 answers:
    {replace: engine.attention.cpu.CpuBackend.batch_answers, by: 4096, workload: *short, examples: 24, memory: true}
