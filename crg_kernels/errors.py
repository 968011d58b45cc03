"""What the library raises and warns on purpose."""


class CRGError(Exception):
    """Base of every error that crg_kernels raises on purpose."""


class InputError(CRGError, ValueError):
    """A setting, tensor, prompt or file is not valid."""


class UnsupportedError(CRGError):
    """A model or a `generate` option cannot be gated."""


class BackendError(CRGError):
    """The backend that was asked for cannot run here."""


class NumericalError(CRGError):
    """The model produced non-finite route effects."""


def non_finite(what: str, step: int) -> NumericalError:
    return NumericalError(
        f"The model gave non-finite {what} at new token {step}. Check the image and the weights for NaN; "
        "if the model is in float16, load it in bfloat16 or float32."
    )


class CRGWarning(UserWarning):
    """Something runs, but not in the way that the caller may expect."""
