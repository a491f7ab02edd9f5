"""Files of weights: finding them, opening them as Checkpoints, and writing Checkpoints into them.

Start with format.py, which says what a format implements, and table.py, which lists the formats. locate.py
goes from a path to the format and the file that it means, and export.py from a path to the format to write.
folder_listing.py describes a version's folder, for `pull` and for the server. It draws on the other files
whose names start with "folder_".

Most formats only parse a header into a list of tensors, and leave the reading of values to tensors.py.
gguf.py is a short example. No format trusts its input, imports a framework or runs code from a file.
"""
