"""Hunt for wrong values under `jit`, `vmap` and `grad`, against plain eager loops. It fails if it finds one.

    python tests/hunt/hunt.py                         all of it
    python tests/hunt/hunt.py programs --count 200    a part
    python tests/hunt/hunt.py reduce --seed 17        a short program with the fault of program 17

An error, or a function that `jit` runs as plain Python, counts as refused. `--refused` lists those too.
"""

import argparse
import faulthandler
import os
import re
import sys
import warnings

import torch
from hunt_operators import operators, refused_calls, trials_of
from hunt_programs import fault, generate, reduced
from hunt_state import try_stateful
from hunt_trials import Hunt, eager, replayed

from tdfunc.backends.cpu import members


def hunt_programs(hunt, options):
    for seed in range(options.seed, options.seed + options.count):
        program, wanted = generate(seed)
        hunt.add(program.trial(), wanted)


def hunt_state(hunt, options):
    for seed in range(options.seed, options.seed + options.count // 3):
        try_stateful(hunt, seed)


def hunt_operators(hunt, options):
    hunt.pack *= 4
    chosen = [op for op in operators() if re.search(options.operators, op.name)]
    for op in chosen:
        for trial, wanted in trials_of(op, options.samples, options.seed):
            hunt.add(trial, wanted)
    print(f"{len(chosen)} operators")


def hunt_errors(hunt, options):
    """Where torch raises, a compiled call must too."""
    for op in [op for op in operators() if re.search(options.operators, op.name)]:
        for name, fn, tensors in refused_calls(op, options.seed):
            try:
                hunt.compiled(fn)(tensors)
            except Exception as error:
                is_about_tracing = str(error).startswith("inside tdfunc.jit")
                hunt.note("bad arguments", "refused" if is_about_tracing else "right", name, str(error)[:80])
            else:
                hunt.note("bad arguments", "wrong", name, "torch raises, and jit does not")


def reduce(hunt, options):
    """The first way of running that has the fault tells where it lies."""
    program = generate(options.seed)[0]
    for way, wrap in (("eager", eager), ("replayed", replayed), ("compiled", hunt.compiled)):
        if fault(program, wrap):
            program = reduced(program, wrap)
            return print(f"{program}\n{way}: {fault(program, wrap)}")
    return print(f"{program}\nAlone, this program is right.")


PARTS = {
    "programs": hunt_programs,
    "state": hunt_state,
    "operators": hunt_operators,
    "errors": hunt_errors,
    "reduce": reduce,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0, help="of the first program, or of the operators' samples")
    parser.add_argument("--count", type=int, default=3300, help="how many programs; a third as many have state")
    parser.add_argument("--operators", default="", help="a regular expression for their names")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--pack", type=int, default=40, help="how many programs are compiled as one")
    parser.add_argument("--backend", help="as jit takes it")
    parser.add_argument("--threads", type=int, default=1, help="if several, even small programs are split among them")
    parser.add_argument("--refused", action="store_true")
    options = parser.parse_args()

    def tell(line):
        if options.refused or line.startswith("wrong"):
            print(line, flush=True)

    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    if options.threads > 1:
        members._LEAST_WORK = members._FORK = 0
    wrong = 0
    for part in [options.part] if options.part else ["programs", "state", "operators", "errors"]:
        hunt, start = Hunt(options.backend, options.pack, tell), sum(os.times()[:4])
        PARTS[part](hunt, options)
        hunt.finish()
        print(f"{part}, in {sum(os.times()[:4]) - start:.0f} s of CPU time\n{hunt.summary()}", flush=True)
        wrong += len(hunt.wrong)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
