"""Explaining a file that no format recognises: a failed download, or a kind of file that is not read.

Each table pairs a pattern for a file's first bytes with what to say about such a file.
"""

import re

from weightsvc._base.errors import CorruptionError, FormatError, WeightsvcError
from weightsvc._formats.table import what_is_read
from weightsvc._io.files import File, split_suffix

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 512
_START_OF_PAGE = rb"(?is)(\xef\xbb\xbf)?\s*<(!--|!doctype html|html|head|body|\?xml)"

# What a failed download leaves in place of any file. Each text follows the file's name.
_FAILED_DOWNLOADS = (
    (rb"\Z", "is empty. Its download or its save did not finish: fetch it again."),
    (
        rb"version https://git-lfs\.",
        "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its repository.",
    ),
    (
        _START_OF_PAGE,
        "is an HTML or XML page, such as a login or error page saved in place of the weights. "
        "Download it again, from the link to the raw file.",
    ),
)
# Files that the user can convert. Each text follows the file's name.
_CONVERTIBLE = (
    (
        rb"\x80[\x02-\x05]",
        "is a Python pickle that `torch.save` did not write. Loading one runs its code, so weightsvc never "
        "does. If you trust it, load it in Python and pass its arrays to `weightsvc.save`.",
    ),
    (rb"\x93NUMPY", "is a single .npy array, which has no name. Put it in an .npz with `numpy.savez`."),
    (rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a", "is an archive: unpack it first."),
)
# Formats of weights that weightsvc does not read.
_NOT_READ = (
    (rb"lmgg|fmgg|tjgg|algg", "a GGML file, the forerunner of GGUF"),
    (rb"(?s).{4}ORTM", "an ONNX Runtime model"),
    (rb"(?s).{4}ET\d\d", "an ExecuTorch program"),
    (rb"[fp]trt", "a TensorRT engine"),
    (rb"\x12\x01\0{14}", "an MXNet parameter file"),
    (rb"7767517\s", "an ncnn model"),
    (rb"(?s)(<\?xml[^>]*>\s*)?<net\s", "an OpenVINO model"),
    (rb"MATLAB 5\.0", "a MATLAB file"),
    (rb"root\0", "a ROOT file"),
    (rb"\s*node\s*\{\s*name:", "a TensorFlow graph in text form"),
)
# These formats have no signature, so only the suffix tells them.
_NOT_READ_BY_SUFFIX = {
    ".caffemodel": "a Caffe model",
    ".mlmodel": "a Core ML model",
    ".pdiparams": "a PaddlePaddle parameter file",
    ".t7": "a file of Lua's Torch",
    ".weights": "a Darknet model",
}
# A V1 checkpoint is recognised by its end. This is how one starts.
_START_OF_TENSORFLOW_V1 = re.compile(rb"(?s)\0\0.{1,5}\n.{1,5}\n")


def is_page(file: File) -> bool:
    """Tell whether a file is HTML or XML, as a web server's answer for a directory or for an error is."""
    return re.match(_START_OF_PAGE, file.peek(0, _HEAD_BYTES)) is not None


def failed_download(file: File) -> str | None:
    """If a failed download left this file in place of another, return text that says so after its name."""
    return _look_up(_FAILED_DOWNLOADS, file.peek(0, _HEAD_BYTES))


def error_for(file: File) -> WeightsvcError:
    """Return the error for a file that no format recognises."""
    head = file.peek(0, _HEAD_BYTES)
    failed_download = _look_up(_FAILED_DOWNLOADS, head)
    # A signature comes first, since an OpenVINO model is XML and would pass for a saved page.
    other_format = _look_up(_NOT_READ, head)
    if not other_format and not failed_download:
        other_format = _NOT_READ_BY_SUFFIX.get(split_suffix(file.name)[1])

    if other_format:
        return FormatError(f"{file} looks like {other_format}, which is not read. {what_is_read()}")
    if failed_download:
        return FormatError(f"{file} {failed_download}")
    if HDF5_MAGIC.startswith(head):
        return CorruptionError(f"{file} is an HDF5 file cut short at {file.size} bytes. Fetch it again.")
    if _START_OF_TENSORFLOW_V1.match(head):
        return CorruptionError(f"{file} is a TensorFlow V1 checkpoint that is cut short. Fetch it again.")
    if advice := _look_up(_CONVERTIBLE, head):
        return FormatError(f"{file} {advice}")
    return FormatError(f"{file} is in no known format: it starts with {head[:16]!r}. {what_is_read()}")


def _look_up(table: tuple[tuple[bytes, str], ...], head: bytes) -> str | None:
    for pattern, text in table:
        if re.match(pattern, head):
            return text
    return None
