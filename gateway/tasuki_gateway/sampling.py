"""How each choice is sampled: as the request says, and otherwise by the defaults."""

import hashlib
import secrets
from dataclasses import asdict, replace
from typing import Any

from tasuki.errors import StartupError
from tasuki.request import Sampling
from tasuki.settings import GatewayOptions
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.ask import Options, SamplingChoices
from tasuki_gateway.errors import BadField
from tasuki_gateway.fields import parse


def sampling_defaults(description: pb.ModelDescription, options: GatewayOptions) -> dict[str, Any]:
    """The operator's, then the model's, then neutral ones."""
    known = SamplingChoices.__struct_fields__
    defaults = {name: value for name, value in asdict(Sampling()).items() if name in known}
    for origin, values in (
        ("generation_config.json", dict(description.sampling_defaults)),
        ("--override-generation-config", options.sampling_defaults),
    ):
        if unknown := values.keys() - known:
            raise StartupError(f"{origin} has {min(unknown)}, but can set only {', '.join(known)}")
        defaults |= {name: int(x) if x.is_integer() else x for name, x in values.items()}
    try:
        return parse(defaults, SamplingChoices).stated()
    except BadField as error:
        raise StartupError(
            f"a sampling default is not valid ({error}). They come from generation_config.json, "
            "unless --override-generation-config gives others"
        ) from None


def sampling_of(options: Options, defaults: dict[str, Any]) -> Sampling:
    chosen = defaults | options.stated()
    chosen["top_k"] = max(chosen["top_k"], 0)
    seed = secrets.randbits(64) if options.seed is None else options.seed
    return Sampling(**chosen, seed=(seed + 2**63) % 2**64 - 2**63)


def for_choice(sampling: Sampling, choice: int) -> Sampling:
    """The first is the answer that the seed gives alone. The others are no other seed's first."""
    if not choice:
        return sampling
    digest = hashlib.blake2b(b"%d %d" % (sampling.seed, choice), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest, signed=True))
