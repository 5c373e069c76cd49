"""One sample's text as its tokens arrive, cut at the first stop string."""

from collections.abc import Iterable, Sequence

from infer_engines.tokenization.vocabulary import Detokenizer, Vocabulary


class TokenStreamer:
    """One sample's text. Streamed and unstreamed answers both come from here, so they cannot differ."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        *,
        hidden_ids: frozenset[int] = frozenset(),
        continues_text: bool = False,
        includes_stop: bool = False,
    ) -> None:
        self._detokenizer = Detokenizer(vocabulary, continues_text=continues_text)
        self._stops, self._includes_stop = stops, includes_stop
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._hidden_ids = hidden_ids
        self._held = ""  # text that may yet become a stop string
        self.stopped = False

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        if token_id in self._hidden_ids:
            return ""
        text = self._held + self._detokenizer.push(token_id)
        if self._first_characters.isdisjoint(text):  # no stop string starts in it, so none was held either
            return text
        if may_stop:
            # Only a match that ends in the fresh text counts: an earlier one came before `min_tokens`.
            starts = [text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stops]
            if found := [(at, at + len(stop)) for at, stop in zip(starts, self._stops, strict=True) if at >= 0]:
                self.stopped, self._held = True, ""
                start, end = min(found)
                return text[: end if self._includes_stop else start]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def push_all(self, token_ids: Iterable[int]) -> str:
        """For a sample without stop strings."""
        assert not self._stops
        return self._detokenizer.push_all([token_id for token_id in token_ids if token_id not in self._hidden_ids])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self.stopped else held + self._detokenizer.flush()
