"""Refusing one rank's file of a checkpoint that only the tool which wrote it can put together.

Such a file is a valid one of its format, and its tensors have the model's own keys. But they are slices, and
nothing says along which axis. The tools are known by how they name their files, so a file that is renamed is
read as it is.
"""

import re
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.nests import Special
from weightsvc._io.files import File


class _Layout(NamedTuple):
    tool: str
    # How a file's path ends. Its group "rank" may be 0 in a run with one rank, whose file is whole. A pattern
    # without that group matches only the files of a sharded state.
    pattern: str
    # How to get one file of whole tensors.
    advice: str


# The second rank's file may be missing too, so those of the first few ranks are looked for.
_RANKS_SOUGHT = 8
_MERGE = "Merge the ranks' files with the program that saved them"
_MEGATRON = "Convert the checkpoint with Megatron's tools/checkpoint/convert.py"
_LAYOUTS = (
    _Layout(
        "DeepSpeed ZeRO",
        r"(bf16_)?zero_pp_rank_\d+_?mp_rank_\d+_?(model|optim)_states\.pt",
        "Merge the ranks' files with the zero_to_fp32.py that DeepSpeed saved above their folder",
    ),
    _Layout("DeepSpeed", r"mp_rank_(?P<rank>\d\d)_model_states\.pt", _MERGE),
    _Layout("DeepSpeed", r"layer_\d+-model_(?P<rank>\d\d)-model_states\.pt", _MERGE),
    _Layout("Megatron", r"mp_rank_(?P<rank>\d\d)/model_(optim_)?rng\.pt", _MEGATRON),
    # The further numbers are the ranks in a pipeline and among experts.
    _Layout("Megatron", r"mp_rank_\d\d(_\d\d\d){1,2}/model_(optim_)?rng\.pt", _MEGATRON),
    _Layout(
        "Llama",
        r"consolidated\.(?P<rank>\d\d)\.pth",
        "Convert the checkpoint with transformers' convert_llama_weights_to_hf.py",
    ),
    _Layout(
        "accelerate's FSDP",
        r"(pytorch_model_fsdp(_\d+)?|optimizer_\d+)_rank(?P<rank>\d{1,6})\.bin",
        "Load the state with accelerate, and save it with a full state dict",
    ),
    _Layout(
        "FSDP on XLA",
        r"rank\d+-of-(?!1-)\d+-(pytorch_model\.bin|optimizer\.pt)",
        "Merge the ranks' files with torch_xla's consolidate_sharded_model_checkpoints",
    ),
    _Layout(
        "vLLM",
        r"model-rank-(?P<rank>\d{1,6})-part-\d+\.safetensors",
        "Use the checkpoint from which vLLM loaded the model",
    ),
)
_PATTERNS = [(re.compile(rf"(?:^|(?<=/)){layout.pattern}\Z", re.ASCII), layout) for layout in _LAYOUTS]


def check_name(file: File) -> None:
    """Raise if a file's name, or that of another rank's file, shows that it is one of several."""
    for pattern, layout in _PATTERNS:
        if (match := pattern.search(_path_of(file))) and _has_other_ranks(file, match):
            raise _one_rank(file, layout)


def check_settings(file: File, nest: Any) -> None:
    """Raise if a first rank's file records that the model was split, wherever the other files are."""
    match nest:
        case {"mp_world_size": int(ranks)} | {"args": Special(_, {"tensor_model_parallel_size": int(ranks)})}:
            for pattern, layout in _PATTERNS:
                if ranks > 1 and pattern.search(_path_of(file)):
                    raise _one_rank(file, layout)


def _path_of(file: File) -> str:
    """Return a path that ends with the names of a file's folder and of the file."""
    return f"{file.folder.real_path().rstrip('/')}/{file.name}"


def _has_other_ranks(file: File, match: re.Match[str]) -> bool:
    rank = match.groupdict().get("rank")
    if rank is None or int(rank) > 0:
        return True
    path = match.string
    before, after = path[match.start() : match.start("rank")], path[match.end("rank") :]
    folder = file.folder.parent() if "/" in after else file.folder
    if folder is None:
        return False
    others = (f"{before}{other:0{len(rank)}}{after}" for other in range(1, _RANKS_SOUGHT))
    not_fetched = folder.not_fetched()
    return any(name in not_fetched or folder.file(name) for name in others)


def _one_rank(file: File, layout: _Layout) -> FormatError:
    return FormatError(
        f"{file} holds only one rank's share of a checkpoint of {layout.tool}, and weightsvc cannot join "
        f"those. {layout.advice}, or rename this file to read it alone."
    )
