"""What every other package uses: errors, limits, names, the environment, secrets, the terminal and threads.

These modules import nothing from the rest of weightsvc, and each can be read alone.
"""
