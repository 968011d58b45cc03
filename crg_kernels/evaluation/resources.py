"""Other people's word lists, which we download from their homes and do not ship."""

from pathlib import Path

from crg_kernels.errors import InputError
from crg_kernels.extras import require_extra

_CHAIR = (
    "https://raw.githubusercontent.com/LisaAnne/Hallucination/6e4d33c4bedf6dfcd24c61bf527f40714717be47/data/"
)
_AMBER = (
    "https://raw.githubusercontent.com/junyangwang0410/AMBER/534babf6bbfcce2e735c26289dedfb21cef3c939/data/"
)
_LISTS = {
    "synonyms.txt": (_CHAIR, "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2"),
    "relation.json": (_AMBER, "c4c1491e9bbc3209abc1888c12a1bf8413bdbab8a0d8be04b990a2e7680cf23e"),
    "safe_words.txt": (_AMBER, "f92cf1123f4578a2630832fac3e6ac4de36212ea55859d3bed4fd233723f4043"),
}


def word_list(name: str, folder: Path, remedy: str) -> Path:
    """The file in `folder`, or else the official one, checked against its SHA-256."""
    if (folder / name).is_file():
        return folder / name
    require_extra("eval", "pooch")
    import pooch

    home, checksum = _LISTS[name]
    try:
        return Path(pooch.retrieve(home + name, checksum, name, pooch.os_cache("crg_kernels")))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {home}{name} ({type(error).__name__}). {remedy}") from error
