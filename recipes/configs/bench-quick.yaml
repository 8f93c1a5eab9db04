examples: 20
batch_sizes: [8]
tables: []
