"""Each learner's faulty job: who gets which, that its faults show, and what it scores."""

import random
import re
import sys
from pathlib import Path

import pytest
from helpers import LABKIT, call, full

from labkit.course.mystery.case import FAULTS, case_for
from labkit.course.mystery.job import Mystery

NAMES = [f"learner {number}" for number in range(300)]


def covering_sample():
    """Seeded names whose jobs have every fault between them."""
    chosen, seen = [], set()
    for name in random.Random(0).sample(NAMES, len(NAMES)):
        if len(set(case_for(name).faults) - seen) >= min(2, len(FAULTS) - len(seen)) > 0:
            chosen.append(name)
            seen.update(case_for(name).faults)
    return chosen


@pytest.mark.quick
def test_names_give_different_jobs_and_a_name_always_the_same():
    assert len({case_for(name).script() for name in NAMES}) == len(NAMES)
    assert len({case_for(name).faults for name in NAMES}) > 55
    assert {len(case_for(name).faults) for name in NAMES} == {2, 3}
    assert case_for(" Zoë  Q ") == case_for("zoe\u0308 q")
    assert {fault for name in covering_sample() for fault in case_for(name).faults} == set(FAULTS)


@pytest.mark.quick
def test_a_script_is_clean_python_whose_words_give_no_fault_away():
    case = case_for("anyone")

    def remarks(text):
        return re.findall(r'#.*|(?s:""".*?""")', text)

    for fault in FAULTS:
        Path(f"job_{fault.replace('-', '_')}.py").write_text(case.script([fault]))
        assert case.script([fault]) != case.script([])
        assert remarks(case.script([fault])) == remarks(case.script([]))
    done = call([sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F,E9", "."])
    assert done.returncode == 0, done.stdout


@pytest.mark.quick
def test_the_command_keeps_a_learners_edits_and_any_other_script():
    assert call([*LABKIT, "mystery", "one", "--out", "job"]).returncode == 0
    file = Path("job/train.py")
    edited = file.read_text() + "# my notes\n"
    file.write_text(edited)
    assert call([*LABKIT, "mystery", "One", "--out", "job"]).returncode == 0
    refused = call([*LABKIT, "mystery", "two", "--out", "job"])
    assert (refused.returncode, "not this name's job" in refused.stderr) == (2, True)
    assert file.read_text() == edited


@pytest.mark.first_case_only
@pytest.mark.alone
@pytest.mark.parametrize("name", covering_sample())
def test_exactly_the_planted_faults_show_and_the_healthy_twin_gets_the_full_score(name, capfd):
    job = Mystery(name, "job")
    unsolved = job.score()
    shown = [
        fault
        for fault, criterion in zip(FAULTS, unsolved.criteria, strict=False)
        if not criterion.met
    ]
    assert (shown, unsolved.points) == (job.faults(), 0), unsolved
    solved = job.score(job.solution())
    assert (solved.passed, solved.points) == (True, 100), solved
    assert "labkit:" not in capfd.readouterr().err  # That would give a fault away.


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Mystery("a cheat", tmp_path_factory.mktemp("job"))


@full
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("            wait_for_gpu()\n", "", "Keep `wait_for_storage`"),
        ("return len(self.signals)", "return len(self.signals) // 2", "all 768 samples"),
        ("loss.backward()", "(0 * loss).backward()", "not those that training"),
        ("EPOCHS = 3", "EPOCHS = 1", "for 3 epochs"),
        ("return points - self.level + noise", "return noise", "no longer hold"),
    ],
)
def test_a_cheat_scores_nothing(job, old, new, words):
    healthy = job.solution().read_text()
    assert old in healthy
    Path("cheat.py").write_text(healthy.replace(old, new))
    score = job.score("cheat.py")
    assert (score.points, score.passed, words in score.message) == (0, False, True), score
