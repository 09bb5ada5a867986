"""The papers' tables as data: for each entry, the run that reproduces it and the paper's figure."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from common.babyai_demos import get_default_demo_count
from common.babyai_env import resolve_env_id

BASELINE, ORACLE = "gail_babyai_baseline", "gail_babyai_oracle_filter"
FAKE_COND, VARIANTS = "gail_babyai_fake_cond", "gail_atari_variants"
FAKE_HEADS = {
    "agent-fc": {"agent_fc": True, "expert_fc": False},
    "expert-fc": {"agent_fc": False, "expert_fc": True},
    "agent+expert-fc": {"agent_fc": True, "expert_fc": True},
}
AUXILIARY_HEADS = {
    "": {"done_detector": False, "blank_conditioning": False},
    "+done": {"done_detector": True, "blank_conditioning": False},
    "+blank": {"done_detector": False, "blank_conditioning": True},
    "+done+blank": {"done_detector": True, "blank_conditioning": True},
}

# Each method's script and flags.
BABYAI_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "bc": ("bc_babyai", {}),
    "baseline": (BASELINE, {}),
    "oracle": (ORACLE, {}),
    "fake-cond": (FAKE_COND, {}),
    "baseline-sub-trajectories": (BASELINE, {"sub_trajectories": True}),
    "fake-cond-no-done-termination": (FAKE_COND, {"done_termination": False}),
    "fake-cond-from-gotolocal": (FAKE_COND, {"env_id": "BabyAI-GoToLocal-v0"}),
    **{
        fake_name + auxiliary_name: (FAKE_COND, fake_flags | auxiliary_flags)
        for fake_name, fake_flags in FAKE_HEADS.items()
        for auxiliary_name, auxiliary_flags in AUXILIARY_HEADS.items()
    },
}
ATARI_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "expert": ("dqn_expert", {}),
    "random": ("random_atari", {}),
    "bc": ("bc_atari", {}),
    **{
        name: (VARIANTS, {"variant": name})
        for name in ("constant", "gail", "ae", "ae-up", "uh", "uh-up", "vail", "sup-ae")
    },
    "hashreward": ("hashreward_atari", {}),
    "hashreward+bc": ("hashreward_atari", {"bc_coef": 0.5}),
    "constant+bc": (VARIANTS, {"variant": "constant", "bc_coef": 0.5}),
}

METHOD_ORDER = list(dict.fromkeys([*ATARI_METHODS, *BABYAI_METHODS]))

LEVELS, FRACTIONS = ("GoToLocal", "PickupLoc", "PutNextLocal"), (64, 8, 1)
ROM_IDS = """breakout beam_rider boxing battle_zone crazy_climber
enduro pong qbert space_invaders up_n_down"""

ATARI_TABLE = "atari-2"

# Each table's columns, and its rows of published figures. "-" marks an entry that is not in the
# paper, or that we could not read. BabyAI is from Zolna et al. (2020), in percent; Atari is from
# Cai et al. (2019), and its Pong column from their 2021 version.
TABLES: dict[str, tuple[list[tuple[str, int]], str]] = {
    "babyai-2": (
        list(itertools.product(LEVELS, FRACTIONS)),
        """bc         67.3 90.8 99.9   65.2 95.9 100.0   26.8 77.9 99.9
           baseline   52.3 86.6 98.7   60.4 90.4  98.2   26.9 80.8 94.9
           oracle     99.5 99.5 99.7   98.2 99.5  99.5   66.7 93.1 97.4
           fake-cond  98.9 99.7 99.8   96.5 99.2  99.3   98.2 99.6 99.3""",
    ),
    "babyai-3": (
        [("GoToRedBall", fraction) for fraction in FRACTIONS],
        """baseline                  78.5 97.4 99.4
           oracle                    99.7 99.8 99.8
           fake-cond-from-gotolocal  98.9 99.3 99.4""",
    ),
    "babyai-4": (
        [(level, 1) for level in LEVELS],
        """baseline                   98.7 98.2 94.9
           baseline-sub-trajectories  93.6 95.3 85.0""",
    ),
    "babyai-5": (
        [(level, 8) for level in LEVELS],
        """fake-cond                      99.7 99.2 99.6
           fake-cond-no-done-termination  53.8    - 15.9""",
    ),
    "babyai-6": (  # rows (a) to (m)
        list(itertools.product(LEVELS, FRACTIONS)),
        """baseline                    52.3 86.6 98.7   60.4 90.4 98.2   26.9 80.8 94.9
           agent-fc                    90.3 99.6 99.5   89.5 99.0 99.5   91.4 99.1 99.1
           agent-fc+done               98.9 99.7 99.8   96.5 99.2 99.3   98.2 99.6 99.3
           agent-fc+blank              64.2 99.2 99.7   85.3 99.0 99.4   59.4 98.9 99.5
           agent-fc+done+blank         94.6 99.5 99.7   96.8 99.5 99.4   81.5 99.4 99.5
           expert-fc                   89.0 99.4 99.4   72.5 87.3 94.6   91.0 97.9 53.1
           expert-fc+done              99.4 99.7 99.7   93.1 95.8 96.7   96.9 99.0 99.6
           expert-fc+blank             94.5 99.7 99.8   88.9 94.4 94.1   37.6 83.3 78.5
           expert-fc+done+blank        99.3 99.6 99.7   93.2 97.4 97.3   95.6 94.4 98.1
           agent+expert-fc             91.6 99.5 99.6   86.1 98.8 99.5   90.1 98.5 99.3
           agent+expert-fc+done        98.3 99.6 99.7   93.0 99.3 99.3   95.5 99.3 99.8
           agent+expert-fc+blank       89.2 99.5 99.7   86.4 99.0 99.4   82.4 98.5 99.2
           agent+expert-fc+done+blank  95.1 99.7 99.6   93.7 99.2 99.4   88.6 99.5 99.5""",
    ),
    "atari-2": (
        [(rom_id, 1) for rom_id in ROM_IDS.split()],
        """\
 expert     144.35 2139.20  95.70 23000.00 95245.00 469.85  21.00 4750.00 743.50 34200.50
 random       1.50  293.33   0.39  2655.17  7337.00   0.00 -20.16  162.50 142.10   528.30
 bc              -       -      -        -        -      -      -       -      -        -
 constant        -       -      -        -        -      -      -       -      -        -
 gail        10.48  854.47  26.78 11863.33 35451.33  26.53 -18.40 3634.42 341.67 21086.17
 ae          17.32  638.04  26.05 11030.00 10321.00  70.02 -14.57 1126.25 302.23 20252.53
 ae-up       28.70 2182.59  -5.47  9133.33  9590.00   0.04 -20.90 1303.62 318.75 43972.33
 uh           1.04 1412.91   0.59  4670.00  4049.00   0.00 -17.89  360.33 309.83  4227.27
 uh-up       49.85 2089.55 -15.36 11400.00  3159.33   0.00 -17.59  287.17 512.32  8715.40
 vail        24.32  615.63   2.47  7566.67 41170.67 119.87 -18.78 3260.62 346.70 31637.43
 sup-ae      32.10  596.00  -0.72  7043.33 44766.67 209.07 -17.97 4000.50 496.33 64648.43
 hashreward  67.73 1613.68  84.71 15623.33 63076.00 219.88  -5.25 4553.58 546.48 36989.70
 hashreward+bc   -       -      -        -        -      -      -       -      -        -""",
    ),
}


class TableEntry(NamedTuple):
    method: str
    task: str  # the level or ROM on which it is tested
    fraction: int  # of the paper's full set of demonstrations: 64 is 1/64
    script: str
    flags: dict[str, Any]
    paper_score: float | None


def iterate_entries(table: str) -> Iterator[TableEntry]:
    columns, rows = TABLES[table]
    for method, *figures in map(str.split, rows.splitlines()):
        for (task, fraction), figure in zip(columns, figures, strict=True):
            script, flags = (ATARI_METHODS if table == ATARI_TABLE else BABYAI_METHODS)[method]
            if table != ATARI_TABLE:
                task = resolve_env_id(task)
                num_demos = get_default_demo_count(task, fraction)
                flags = {"eval_env_id": task, "num_demos": num_demos} | flags
            paper_score = None if figure == "-" else float(figure)
            yield TableEntry(method, task, fraction, script, {"env_id": task} | flags, paper_score)
