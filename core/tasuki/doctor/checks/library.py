"""Whether torch loads, which most other checks need."""

from tasuki.doctor.findings import Failure, Finding, Verdict


def examine(_: None) -> list[Finding]:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise Failure(
            f"it cannot be loaded: {error}",
            "Install a build of torch for this machine. Only a gateway can do without it.",
        ) from None
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return [Finding("torch", Verdict.OK, f"{torch.__version__}, {build}")]
