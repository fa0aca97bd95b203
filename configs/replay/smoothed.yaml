eps: 1e-5
clip: null
halvings: 4
