"""Figures as text or JSON."""

import json
from typing import Any

TIMES = {"block map", "attention", "whole call", "fastest dense", "speed-up", "peer", "frontier"}
TIMES |= {"backward", "dense backward", "backward peer"}


def as_text(f: dict[str, Any]) -> str:
    lines = [
        ("device", f["device"]),
        ("back end", f["backend"]),
        ("input", f"{f['input']}, {f['dtype']}, {f['layout']}" + ", causal" * f["causal"]),
        (
            "shape",
            f"batch {f['batch']}, {f['heads']} heads ({f['kv_heads']} KV), {f['seqlen']} queries, "
            f"{f['seqlen_k']} keys, head size {f['head_dim']}",
        ),
    ]
    lines += [(name, str(f[name])) for name in ("precision", "pvthreshd") if f[name]]
    dense = "fastest dense", f"{f['dense_ms']:.3f} ms ({f['dense']})"
    lines += (
        [dense, *map(_point_line, f["frontier"])] if "frontier" in f else _result_lines(f, dense)
    )
    lines += _backward_lines(f["backward"]) if "backward" in f else []
    if f["interpreted"]:
        lines = [(name, text + " [meaningless]" * (name in TIMES)) for name, text in lines]
    lines += [("note", note) for note in f["notes"]]
    return as_table(lines)


def as_table(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<15}{value}" for name, value in lines)


def _point_line(x: dict[str, Any]) -> tuple[str, str]:
    figures = f"density {x['density']:.3f}  error {x['rel_l1']:.4f}  {x['ms']:.3f} ms"
    return "frontier", f"{x['method']:<22}{x['setting']:<8g}{figures}"


def _result_lines(f: dict[str, Any], dense: tuple[str, str]) -> list[tuple[str, str]]:
    if f["selector"] != "MeanSim":
        rule = f"{f['selector']} {f['goal']}"
    else:
        rule = f"top-k {f['topk']}" if (f["topk"] or 0) > 0 else f"CDF {f['cdfthreshd']}"
    return [
        ("density", f"{f['density']:.3f} ({rule}, blocks of {f['blkq']} x {f['blkk']})"),
        ("block map", f"{f['map_ms']:.3f} ms"),
        ("attention", f"{f['attention_ms']:.3f} ms, {f['tflops']:.3g} TFLOP/s on kept blocks"),
        ("whole call", f"{f['total_ms']:.3f} ms"),
        dense,
        ("speed-up", f"{f['speedup']:.2f}x"),
        ("error", f"{f['rel_l1']:.4f} (relative L1 against exact attention)"),
        *(("peer", f"{ms:.3f} ms ({name})") for name, ms in f.get("peers_ms", {}).items()),
        *([("check", _check_text(f["check"]))] if "check" in f else []),
    ]


def _backward_lines(f: dict[str, Any]) -> list[tuple[str, str]]:
    rate = f"{f['tflops']:.3g} TFLOP/s on kept blocks, {f['speedup']:.2f}x the dense speed"
    lines = [
        ("backward", f"{f['ms']:.3f} ms, {rate}"),
        ("dense backward", f"{f['dense_ms']:.3f} ms ({f['dense']})"),
        *(("backward peer", f"{ms:.3f} ms ({name})") for name, ms in f.get("peers_ms", {}).items()),
    ]
    if check := f.get("check"):
        verdict = "passed" if check["passed"] else "FAILED"
        lines.append(("backward check", f"{verdict}: {_errors_text(check)}"))
    return lines


def _errors_text(check: dict[str, Any]) -> str:
    near = f"relative L1 is {check['rel_l1_to_host']:.1e} to the host"
    if "rel_l1_to_float64" in check:
        near += f" and {check['rel_l1_to_float64']:.1e} to float64"
    return f"{near}, of {check['tolerance']:.1e} allowed"


def _check_text(check: dict[str, Any]) -> str:
    verdict = "passed" if check["passed"] else "FAILED"
    if "hosts_rel_l1" in check:
        choice = f"the host's own choice leaves an error of {check['hosts_rel_l1']:.4f}"
    else:
        choice = f"the map {'equals' if check['map_equals_host'] else 'differs from'} the host's"
    return f"{verdict}: {choice}; {_errors_text(check)}"


def as_json(results: list[dict[str, Any]]) -> str:
    """One object, or a list of them for a sweep. JSON has no NaN or infinity: they become null."""
    finite = json.loads(json.dumps(results), parse_constant=lambda _: None)
    return json.dumps(finite if len(finite) > 1 else finite[0], indent=2)
