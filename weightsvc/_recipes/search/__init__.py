"""`find_recipe`: finding which tensor of a PyTorch model each variable of its copy in Keras needs.

The search knows no architecture, and hardly looks at names. It rests on one observation: a Keras layer that
has the right weights and the right input computes values that the PyTorch model computed too.

1. Record (reference.py). The PyTorch model, called the reference, runs once. We note a fingerprint of every
   activation, and of the inputs to which each weight was applied. A fingerprint is a tensor's quantiles, so
   it does not depend on the order of axes (comparing.py).

2. Try (trial_model.py, candidates.py). The Keras model runs, and is interrupted before each layer that has
   weights. A candidate for that layer gives each of its variables one of the reference's tensors, transposed,
   cut or joined so as to have the right shape. The first candidates are the weights that PyTorch applied to
   the same input. A candidate fits if the layer's output then has the fingerprint of a recorded activation.

3. Backtrack (backtracking.py). Several candidates may fit. The query, key and value of an attention layer,
   for instance, all have one input, and fit in any order. So each that fits starts a branch of a depth-first
   search, and a wrong branch ends at a later layer where nothing fits. A branch that reaches the end is a
   solution if the two models' outputs agree, element by element. Exactly one solution must exist. Otherwise
   the error says where the models differ, or what the batch cannot tell apart (failures.py).

4. Prove (finding.py). The solution is written as a recipe, the model is restored through that recipe, and the
   outputs are compared once more.

In this package, a variable belongs to the Keras model, and a tensor to the reference. Start with finding.py.
"""
