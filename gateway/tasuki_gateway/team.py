"""The workers of one model, and the placing of requests on them."""

import random
import time
from collections import Counter
from dataclasses import asdict, replace
from statistics import fmean

from tasuki.directory import Directory
from tasuki.request import Request
from tasuki.scheduling.names import page_names, root_name
from tasuki.scheduling.pace import Pace
from tasuki.settings import GatewayOptions
from tasuki.wire.convert import request_to_wire
from tasuki.wire.v1 import worker_pb2 as pb
from tasuki_gateway.admission import Admission, Ticket
from tasuki_gateway.choice import Choice
from tasuki_gateway.member import Member
from tasuki_gateway.metrics import ModelMetrics
from tasuki_gateway.routing import Route, Speeds, Wanted, promise, route
from tasuki_gateway.served_model import ServedModel


class Team:
    def __init__(
        self, model: ServedModel, first: pb.Identity, options: GatewayOptions, metrics: ModelMetrics
    ) -> None:
        self.model, self.metrics = model, metrics
        self.members: dict[str, Member] = {}
        self.admission = Admission(options)
        self.decoders: list[Member] = []  # those that take new work
        self._prefills: list[Member] = []
        self._first = first
        self._places = first.max_num_seqs
        self.replaced = False  # its name has passed to other weights
        # Summaries of the workers' reports, made when first needed after each.
        self._speeds: Speeds | None = None
        self._elsewhere: Counter[Ticket] | None = None

    def mismatch(self, worker: pb.Identity) -> str | None:
        its, theirs = (1 + len(each.other_ranks) for each in (worker, self._first))
        if its != theirs:
            return f"its --tensor-parallel is {its}, and the model's other workers have {theirs}"
        if worker.cache_identity != self._first.cache_identity:
            return (
                "its weights, config or page format differ from those of the model's other workers"
            )
        if worker.description_digest != self._first.description_digest:
            return (
                "its tokenizer, template or defaults differ from those of the model's other workers"
            )
        return None

    def add(self, member: Member) -> None:
        peers = (each for each in self.members.values() if bool(each.decode) == bool(member.decode))
        member.standing.turnover = min((each.standing.turnover for each in peers), default=0)
        self.members[member.identity.id] = member
        self.review()

    def remove(self, member: Member) -> None:
        del self.members[member.identity.id]
        self.review()

    def review(self) -> None:
        """With no decode worker, the limits stay as they were, for requests that wait for one."""
        willing = [member for member in self.members.values() if not member.load.draining]
        self.decoders = [member for member in willing if member.decode]
        self._prefills = [member for member in willing if not member.decode]
        self.note_load()
        if names := [name for each in self.members.values() for name in each.identity.model_names]:
            self.model.names = tuple(dict.fromkeys(names))
        if self.decoders:
            self.model.context = min(member.identity.max_model_len for member in self.decoders)
            self._places = sum(member.identity.max_num_seqs for member in self.decoders)

    def note_load(self) -> None:
        self._speeds = self._elsewhere = None

    def enter(self, ticket: Ticket, count: int) -> bool:
        if self._elsewhere is None:
            self._elsewhere = Counter()
            for load in (member.load for member in self.decoders):
                for batch, counts in ((False, load.other_interactive), (True, load.other_batch)):
                    self._elsewhere.update({Ticket(x, batch): n for x, n in counts.items()})
        return self.admission.enter(ticket, self._places, self._elsewhere, count)

    async def find_pages(self, request: Request, directory: Directory | None) -> dict[str, int]:
        """The prompt's cached tokens, by worker. Redis is asked only if there is a choice."""
        size, workers = self._first.page_size, list(self.members)
        choice = len(workers) > 1 + bool(self._prefills)
        if not (directory and choice and len(request.prompt) > size):
            return {}
        root = root_name(self._first.cache_identity, request.tenant)
        counts = await directory.lookup(workers, page_names(root, request.prompt[:-1], size))
        return {
            worker: count * size for worker, count in zip(workers, counts, strict=True) if count
        }

    def choose(self, request: Request, cached: dict[str, int]) -> tuple[Route, Wanted] | None:
        """None if no decode worker can take it. One with room for the whole answer is preferred."""
        length = len(request.prompt)
        able = [m for m in self.decoders if m.identity.max_model_len > length]
        roomy = [m for m in able if m.identity.max_model_len >= length + request.max_tokens]
        if not (decoders := [member.standing for member in roomy or able]):
            return None
        prefills = [m.standing for m in self._prefills if m.identity.max_model_len > length]
        wanted = Wanted(length, request.max_tokens, request.batch, cached, time.monotonic())
        return route(wanted, decoders, prefills, self._mean_speeds()), wanted

    def send(self, choices: list[Choice], request: Request, chosen: Route, wanted: Wanted) -> None:
        """`request` is the first choice's. The others follow it, and so have its prompt's pages."""
        promise(chosen, wanted)
        call, keeps = self.members[chosen.decode.id].decode, self._prefill_keeps()
        assert call
        first, *others = choices
        request = replace(request, prefill_keeps=keeps, trace=first.audience.arrival.trace)
        submission = pb.Submission(
            request=request_to_wire(request),
            prefill_worker=chosen.prefill.id if chosen.prefill else None,
            prefix=pb.Prefix(**asdict(chosen.prefix)) if chosen.prefix else None,
            followers=[pb.Follower(id=x.request.id, seed=x.request.sampling.seed) for x in others],
        )
        call.submit(choices, submission)

    def _prefill_keeps(self) -> bool:
        """Each role keeps prompts in proportion to its memory, so that the two are one cache."""
        prefill, decode = (
            sum(member.standing.capacity for member in role)
            for role in (self._prefills, self.decoders)
        )
        return random.random() * (prefill + decode) < prefill

    def _mean_speeds(self) -> Speeds:
        if not self._speeds:
            loads = [member.load for member in self.members.values()]
            pace = Pace(
                step_s=fmean([member.load.step_s for member in self.decoders]),
                token_s=fmean([load.token_s for load in loads]),
                doubling_position=loads[0].doubling_position,
            )
            handoff_s = fmean([load.handoff_s for load in loads])
            self._speeds = Speeds(pace, handoff_s, fmean([load.token_copy_s for load in loads]))
        return self._speeds
