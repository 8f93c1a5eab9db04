examples: 8
batch_sizes: [8]
tables: []
