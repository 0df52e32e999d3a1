"""Checks the GPU path and measures it beside its yardsticks, with dummy weights and no network.

Exits with 1 if a check fails or a part breaks. A missed speed target is printed, and is not a failure.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from pathlib import Path

import msgspec
import torch
from rich.console import Console
from rich.table import Table

PARTS = ["kernels", "graphs", "split", "8-bit", "speed", "peer"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu interprets tiny shapes")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], help="parts to leave out")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="where the JSON goes")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu runs the same steps on tiny shapes")
    return options


def main(options: argparse.Namespace) -> int:
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["TRITON_INTERPRET"] = str(int(options.device == "cpu"))  # Triton reads it on import
    from gpu_checks import agreement, eight_bits, speed
    from gpu_checks.rig import Rig, Row

    rig, rows, started = Rig(options.device), list[Row](), time.monotonic()
    timings = [*speed.MEASUREMENTS, eight_bits.eight_bit_speed]
    checks = [agreement.kernels, agreement.graphs, agreement.split, eight_bits.eight_bit_products, *timings, speed.peer]
    parts = ["kernels", "graphs", "split", "8-bit", *["speed"] * len(timings), "peer"]
    for part, check in zip(parts, checks, strict=True):
        if part in options.skip:
            continue
        print(f"{time.monotonic() - started:4.0f} s  {check.__name__}", file=sys.stderr)
        try:
            for row in check(rig):
                rows.append(msgspec.structs.replace(row, part=part))
        except Exception as error:  # time on a GPU is scarce, so the other parts still run
            traceback.print_exc()
            rows.append(Row(check.__name__, None, note=f"{type(error).__name__}: {error}"[:200], part=part))
        gc.collect()
        torch.cuda.empty_cache()
        report = {"card": rig.card.name, "torch": str(torch.__version__), "seconds": time.monotonic() - started}
        options.output.write_bytes(msgspec.json.format(msgspec.json.encode(report | {"rows": rows})))

    caption = "Interpreted on tiny shapes: the timings say nothing about a GPU." if options.device == "cpu" else None
    table = Table("Part", "What", "Measured", "Required", "Result", "Beside", title=rig.card.name, caption=caption)
    for row in rows:
        table.add_row(row.part, row.name, "" if row.value is None else f"{row.value:.4g}", *row.verdict, row.note)
    Console(width=160, markup=False).print(table)
    return int(any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main(parse()))
