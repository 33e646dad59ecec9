"""A verl script's overrides are read as its shell and Hydra would read them, or are named."""

import subprocess
from pathlib import Path

import pytest

from rewards.base.errors import InputError
from tests.importing.test_import import VERL, converted

RUN = f"python3 -m verl.trainer.main_ppo {VERL}"
KEY = "data.max_response_length"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conf/data").mkdir(parents=True)
    Path("common.sh").write_text(f"N=4096\nSHARED='{KEY}=4096 data.seed=3'\n")


def script(text, *arguments):
    return converted(text.replace("RUN", RUN).replace("KEY", KEY), "run.sh", *arguments)


@pytest.mark.parametrize(
    "text",
    [
        'OPTS="KEY=4096 data.seed=3"\nRUN $OPTS',
        'OPTS="\n  data.seed=3 \\\n  KEY=4096\n"\nRUN ${OPTS}',
        'A="data.seed=3"; A="$A KEY=4096"; export B=$A; RUN $B',
        "A=data.seed=3\nA+=' KEY=4096'\nRUN $A",
        'RUN ${OPTS:-"KEY=4096" data.seed=3}',
        ': "${N:=4096}"; RUN KEY=$N ${UNSET:+KEY=1} ${N:+data.seed=3}',
        'A=(KEY=1 # a comment\n); A+=("KEY=4096"); B=(); RUN "${A[@]}" ${B[@]+"${B[@]}"} "$@"',
        'A=(KEY=4096); B=(KEY=1); RUN "${A[@]}"',
        'A="KEY=4096"; B="KEY=1"; RUN $B $A',
        'A=(1 4096); RUN KEY="${A[1]}" data.seed=${#A[@]}',
        "RUN KEY=4096\necho KEY=1",
        'M=${M:-a}\nif [ "$M" = a ]; then N=4096; elif true; then N=1; else N=2; fi\nRUN KEY=$N',
        'N=1; M=7B; [[ $M == *B && -z "${X:-}" ]] && N=4096 || N=2; RUN KEY=$N',
        "N=4096; ON=false; if $ON; then N=1; fi; ! test $N -gt 5 && N=2; RUN KEY=$N",
        'D=gpu\ncase "$D" in\n cpu) N=1;;\n tpu | g*)\n  N=4096\n ;;\n *) N=2 ;;\nesac\nRUN KEY=$N',
        'go() {\n  local N=$1; shift\n  RUN KEY=$N "$@"\n}\ngo 4096 data.seed=3',
        "N=4096; function f { local N=1; return; N=2; }; f; (N=3); N=4 true; RUN KEY=$N",
        'for x in KEY=4096 data.seed=3; do A="${A:-} $x"; done; RUN $A',
        "N=4096\nwhile [[ $# -gt 0 ]]; do case $1 in -n) N=$2; shift 2;; esac; done\nRUN KEY=$N",
        "source ./common.sh\nRUN $SHARED",
        'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n. "$HERE/common.sh"\nRUN $SHARED',
        'CMD="RUN KEY=4096"\n$CMD > log 2>&1',
        "N=4096; CMD='RUN KEY=$N'; eval \"$CMD\"",
        'N=4096; bash -c "RUN \\\n KEY=$N"',
        "cat <<EOF >notes\nIt's KEY=1\nEOF\nRUN `# it's long` KEY=$((2 * (2000 + 48))) | cat",
        """n=3 e= ; RUN model.path="x $n"'$n'\\ z#2 KEY=${e:-$((n + 4093))} # a.e=3""",
        "RUN KEY=$'4096'\nexit 0\nRUN KEY=1",
    ],
)
def test_overrides_are_those_that_bash_passes(text):
    keys, comments = script(text)
    Path("python3").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\" > passed\n")
    Path("python3").chmod(0o755)
    subprocess.run(["bash", "run.sh"], env={"PATH": ".:/usr/bin:/bin"}, check=True)
    passed = Path("passed").read_text().splitlines()[2:]
    assert keys["max_completion_length"] == 4096
    assert keys == script("RUN", *passed)[0]
    assert "wasn't" not in comments and "weren't" not in comments and "Only running" not in comments


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("RUN $EXTRA", "$EXTRA"),
        ('RUN "${EXTRA[@]}"', "$EXTRA"),
        ("OPTS=$(cat options.txt); RUN $OPTS", "$(cat ...)"),
        ("read -r -d '' OPTS <<EOF\nKEY=4096\nEOF\nRUN $OPTS", KEY),
        ('OPTS="KEY=4096"\nRUN', f"{KEY}: the script has it"),
        ('if [ a = b ]; then OPTS="KEY=4096"; fi\nRUN ${OPTS:-}', f"{KEY}: the script has it"),
        ("N=8; ((N *= 2)); RUN KEY=$N", f"{KEY}: its value comes from running the script ($N)"),
        ("N=8k; RUN KEY=${N%k}", f"{KEY}: its value comes from running"),
        ("RUN KEY=1 KEY=$1", f"{KEY}: its value comes from running the script ($1)"),
        ("RUN 'KEY=${data.other}'", f"{KEY}: what its ${{...}} stands for"),
        ("RUN KEY=9 '~KEY'", f"{KEY}: it is deleted"),
        ("source absent.sh; RUN KEY=${N:-512}", "absent.sh, which line 1 sources, wasn't read"),
        ("RUN\nbash stage2.sh", "stage2.sh, which line 2 runs"),
        ("RUN KEY=9\nRUN", "verl is started 2 times"),
        ("RUN --config-path=conf --config-name=mine", "mine (--config-name) wasn't found in conf"),
        ('RUN --config-path "$CONF" --config-name ppo_trainer', "wasn't found in $CONF"),
        ("RUN --multirun", "--multirun"),
        ("RUN model_engine=megatron", "model_engine: the config file that it chooses"),
        (f"python -m recipe.dapo.main_dapo {VERL}", "recipe.dapo.main_dapo wasn't read"),
        ("RUN +other.rollout.n=9 +other.max_response_length=9", "other.rollout.n"),
        ("RUN reward_model.rollout.n=9", "reward_model.rollout.n"),
    ],
)
def test_what_isnt_followed_is_named(text, named):
    keys, comments = script(text)
    assert (keys["max_completion_length"], keys["num_generations"]) == (512, 4)
    assert named in comments


def test_an_undecided_branch_is_named_and_a_variable_decides_it():
    text = """D=$(probe); A=()
        case $D in gpu) N=8;; npu) N=16; A+=(data.seed=3);; esac
        if [ "$DEBUG" = 1 ]; then N=1; fi
        RUN KEY=$N ${A[@]}"""
    keys, comments = script(text)
    assert (keys["max_completion_length"], keys.get("seed")) == (8, None)
    assert "decide line 2, so its branch is a guess. Check A, N, data.seed" in comments
    assert "decide line 3, so its branch is a guess. Check N" in comments
    keys, comments = script(text, "D=npu", "DEBUG=0", "TYPO=1")
    assert (keys["max_completion_length"], keys["seed"], "guess" in comments) == (16, 3, False)
    assert "TYPO: nothing that was read has such a variable" in comments


def test_arguments_after_the_scripts_name_fill_in_and_win():
    keys, _ = script(
        "RUN KEY=$1 data.seed=1 $MORE", "1=64", "++data.seed=2", "MORE=actor.optim.lr=1"
    )
    assert (keys["max_completion_length"], keys["seed"], keys["lr"]) == (64, 2, 1)


def test_overrides_after_a_missing_backslash_are_read_and_named():
    keys, comments = script("RUN \\\n  # data.seed=3 \\\n  KEY=4096")
    assert (keys["max_completion_length"], keys.get("seed")) == (4096, None)
    assert "No backslash leads on to line 3" in comments


MINE = """
hydra: {searchpath: [file://verl/trainer/config]}
defaults:
  - ppo_trainer
  - data: long
  - shared@actor_rollout_ref.actor
  - reward: absent
  - _self_
algorithm: {adv_estimator: grpo}
data:
  max_prompt_length: ${.max_response_length}
  seed: 1
trainer:
  experiment_name: first
  default_local_dir: ${oc.env:OUT,out}/${trainer.experiment_name}
actor_rollout_ref:
  rollout: {n: 6, name: "???"}
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--config-path=conf --config-name=mine",
        '--config-path "$(pwd)/conf" --config-name mine.yaml',
        "-cd $PWD/conf -cn mine",
    ],
)
def test_the_config_that_a_script_names_is_read_under_its_overrides(flags):
    Path("conf/mine.yaml").write_text(MINE)
    Path("conf/data/long.yaml").write_text("max_response_length: 4096\nseed: 9")
    Path("conf/shared.yaml").write_text("optim: {lr: 3e-6}")
    text = f"OUT=runs python3 -m verl.trainer.main_ppo {flags} trainer.experiment_name=second"
    keys, comments = script(text)
    expected = {"max_completion_length": 4096, "max_prompt_length": 4096, "seed": 1, "lr": 3e-6}
    assert keys.items() >= (expected | {"num_generations": 6, "output_dir": "runs/second"}).items()
    assert "reward/absent, in the defaults of mine.yaml, wasn't read" in comments
    assert converted(MINE, "conf/mine.yaml")[0].items() >= expected.items()


def test_a_value_is_read_as_hydra_reads_it():
    keys, _ = script(
        "RUN custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.a.b=0. "
        "'+custom_reward_function.reward_kwargs={c:1,d:[x,\"2\",{e:null}],f:a #b,g:2024-01-01}' "
        "data.train_files=['a.parquet','b.parquet']"
    )
    expected = {"a": {"b": 0.0}, "c": 1, "d": ["x", "2", {"e": None}], "f": "a #b"}
    assert keys["rewards"][0]["args"] == expected | {"g": "2024-01-01"}
    assert keys["dataset"] == ["a.parquet", "b.parquet"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("python -m verl.trainer.main_ppo --config-name=mine", r"(?s)'gae'.*The config mine"),
        ("bash other.sh", r"(?s)nothing in it starts verl.*other.sh"),
        ("RUN\nKEY='1", "line 2 has a quote that is never closed"),
        ("if true; then\nRUN", "has no `fi`"),
        ("f() { f; }; f", "calls itself"),
        ("source run.sh", "calls itself"),
        ("A='1 2 3 4 5 6 7 8 9'; " + "for a in $A; do " * 9 + ":" + "; done" * 9, "repeats too"),
        ("RUN --config-path=conf --config-name=loop", "Does loop.yaml name itself"),
    ],
)
def test_a_script_that_cant_be_read_is_refused_with_the_cause(text, message):
    Path("conf/loop.yaml").write_text("defaults: [loop]")
    with pytest.raises(InputError, match=message):
        script(text)
