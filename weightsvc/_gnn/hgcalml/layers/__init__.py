"""HGCalML's layers as they compute at inference, under their original names. Start reading at `base`.

`indices` lists the neighbours of each hit, starting with the hit itself, and -1 is padding.
"""
