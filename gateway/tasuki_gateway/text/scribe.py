"""One choice's tokens, as deltas. No I/O."""

from dataclasses import dataclass

from tasuki.model.spellings import Spellings
from tasuki.request import Finish, Score
from tasuki_gateway.deltas import Delta, Ending, Kind, Logprob
from tasuki_gateway.text.parser import Parser
from tasuki_gateway.text.writer import TextWriter


@dataclass
class Scribe:
    index: int
    spellings: Spellings
    writer: TextWriter
    parser: Parser | None = None
    min_tokens: int = 0
    scores_ending: bool = True  # the stop token, which has no text, has a logprob all the same
    ending: Ending | None = None
    written: int = 0
    reasoning_tokens: int = 0

    def __post_init__(self) -> None:
        self._unsent: list[Logprob] = []

    def echo(self, text: str, logprobs: list[Logprob]) -> Delta:
        return Delta(self.index, Kind.TEXT, text, logprobs=tuple(logprobs))

    def write(self, token: int, finish: Finish | None, score: Score | None) -> list[Delta]:
        """`finish` is the worker's. A stop string or a tool call can end the choice sooner."""
        self.written += 1
        spellings, writer = self.spellings, self.writer
        silent = finish is Finish.STOP or token in spellings.controls
        content = b"" if silent else spellings.pieces[token]
        text = writer.write(content, last=bool(finish), may_stop=self.written > self.min_tokens)
        if score and (self.scores_ending or finish is not Finish.STOP):
            self._unsent.append(self.logprob(score))
        if writer.stopped:
            finish = Finish.STOP
        if self.parser:
            deltas, finish = self._parse(self.parser, text, finish)
        else:
            deltas = [Delta(self.index, Kind.TEXT, text)] if text else []
        if finish:
            deltas.append(self.end(finish))
        if deltas and self._unsent:
            deltas[0].logprobs, self._unsent = tuple(self._unsent), []
        return deltas

    def end(self, finish: Finish) -> Delta:
        self.ending = Ending(finish, self.writer.stopped if finish is Finish.STOP else None)
        return Delta(self.index, Kind.END, ending=self.ending)

    def logprob(self, score: Score) -> Logprob:
        own, *rivals = (
            Logprob(token, self.spellings.pieces[token], value)
            for token, value in zip(score.tokens, score.logprobs, strict=True)
        )
        return own._replace(rivals=tuple(rivals))

    def _parse(
        self, parser: Parser, text: str, finish: Finish | None
    ) -> tuple[list[Delta], Finish | None]:
        was_reasoning = parser.kind is Kind.REASONING
        parts = parser.feed(text, last=bool(finish), cut_off=finish is Finish.LENGTH)
        if was_reasoning or parser.kind is Kind.REASONING:
            self.reasoning_tokens += 1
            if self._unsent and not parts:  # or its logprob would go with the text
                parts = [(Kind.REASONING, "", None)]
        complete = parser.calls and not parser.open_call
        if complete and (finish is Finish.STOP or (parser.done and not finish)):
            finish = Finish.TOOL_CALLS
        return [Delta(self.index, *part) for part in parts], finish
