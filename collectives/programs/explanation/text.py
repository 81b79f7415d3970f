"""An explanation as text."""

from collections.abc import Iterable, Iterator, Sequence

from collectives.programs.explanation.report import Entry

# Longer lists are cut short here; the JSON has them whole.
MAX_LISTED = 8


def _listed(items: Iterable[object], separator: str = ",") -> str:
    words = list(map(str, items))
    if len(words) > MAX_LISTED:
        words[MAX_LISTED:] = [f"... ({len(words)} in all)"]
    return separator.join(words)


def _groups(groups: Iterable[Iterable[int]]) -> str:
    return "{" + _listed("{" + _listed(group) + "}" for group in groups) + "}"


def _per_rank(received: Sequence[int]) -> str:
    low, high = min(received), max(received)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _launch(launch: Entry) -> str:
    grid = f" {launch['blocks']} blocks x {launch['threads']} threads" if launch["blocks"] else ""
    return launch["algorithm"] + grid


def _details(thunk: Entry) -> Iterator[str]:
    for window in thunk.get("windows", ()):
        yield (
            f"{window['role']} is [{_listed(window['sizes'])}] of {window['of']} "
            f"at {window['offsets']} offsets"
        )
    if thunk.get("async"):
        yield "until its async-done"
    if "op" in thunk:
        yield thunk["op"]
    for key, label in (("replica_groups", "groups"), ("pairs", "pairs")):
        if key in thunk:
            yield f"{label} {_groups(thunk[key])}"
    if "launches" in thunk:
        yield _listed(map(_launch, thunk["launches"]), ", then ")
    if "bytes_received" in thunk and thunk["kind"] != "ragged-all-to-all":
        yield f"receives {_per_rank(thunk['bytes_received'])} bytes"
    if "ops" in thunk:
        yield _listed(thunk["ops"], " ")
    if thunk.get("num_blocks") is not None:
        yield f"{thunk['num_blocks']} blocks of tile [{_listed(thunk['tile_sizes'])}]"
    if thunk.get("trip_count") is not None:
        yield f"{thunk['trip_count']} trips"
    if "decided_on" in thunk:
        yield f"decided on the {thunk['decided_on']}"
    if "note" in thunk:
        yield thunk["note"]


def _thunk_line(thunk: Entry) -> str:
    part = f"{thunk['part']}: " if thunk.get("part", "body") != "body" else ""
    name = f" %{thunk['name']}" if "name" in thunk else ""
    result = f" -> {thunk['result']}" if thunk.get("result") else ""
    details = "; ".join(_details(thunk))
    return f"{'  ' * (thunk['depth'] + 1)}{part}{thunk['kind']}{name}{result}  {details}".rstrip()


def _rewrite_lines(rewrite: Entry) -> Iterator[str]:
    if rewrite["opcode"] == "fusion":
        yield f"  %{rewrite['instruction']} is not fused: {rewrite['detail']}"
        return
    if rewrite["opcode"] == "all-reduce-fusion":
        yield f"  fusing all-reduce %{rewrite['instruction']} stops: {rewrite['detail']}"
        return
    outcome = "and its slice became" if rewrite["applied"] else "stays:"
    yield f"  {rewrite['opcode']} %{rewrite['instruction']} {outcome} {rewrite['detail']}"
    if offset_map := rewrite.get("offset_map"):
        yield f"    shards of {offset_map['shard_size']}, slices of {offset_map['slice_size']}"
        by_group = list(zip(offset_map["readers"], offset_map["owners"], strict=True))
        for readers, owners in by_group[:MAX_LISTED]:
            reading = _listed((f"{at}: {_listed(ids)}" for at, ids in readers.items()), "  ")
            owning = _listed((f"{at}: {owner}" for at, owner in owners.items()), "  ")
            yield f"    readers by offset {{{reading}}}, owners {{{owning}}}"
        if len(by_group) > MAX_LISTED:
            yield f"    ... ({len(by_group)} groups in all)"


def render(report: Entry) -> str:
    lines = [f"{report['program']}: {report['ranks']} rank(s), planned for {report['backend']}"]
    lines += ["", "Thunks", *map(_thunk_line, report["thunks"])]
    if report["rewrites"]:
        lines += ["", "Rewrites"]
        lines += [line for rewrite in report["rewrites"] for line in _rewrite_lines(rewrite)]
    before, after = (_per_rank(report["bytes_received"][when]) for when in ("before", "after"))
    lines += ["", f"Bytes received per rank: {before} before, {after} after"]
    if any(thunk.get("trip_count", 0) is None for thunk in report["thunks"]):
        lines.append("  (a loop whose trips were not counted is taken to run once)")
    return "\n".join([*lines, f"Scratch memory per rank: {report['scratch_bytes']:,} bytes"])
