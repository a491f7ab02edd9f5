"""The matchers that find a Keras model's variables in the files of Keras and of TensorFlow.

These files identify a variable by more than a name, or by a name that each release of Keras spells otherwise.
keras/conventions.py lists the matchers in the order in which they are asked.
"""
