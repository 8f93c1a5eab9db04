examples: 24
batch_sizes: [8]
tables: []
