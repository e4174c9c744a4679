import signal
import threading
import time

import chex
import filelock
import jax
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.runtime import checkpoint, plan, recheck, wave
from jaxdescent.runtime.machine import this_machine
from jaxdescent.search import study
from tests.common import cpu_only, line_loss, output_of, regression, start_python

PARAMS, DATA = regression()

KILLED = """
import hashlib, os, signal, sys, jax, numpy as np
import jaxdescent as jd
from jaxdescent.runtime import recheck, archive
from jaxdescent.runtime import recheck, checkpoint
from jaxdescent.runtime import recheck, plan
from jaxdescent.runtime import recheck, wave
from tests.common import line_loss, regression
folder, engine, kill = sys.argv[1:]
plan.BRIEFEST_CHUNK_SECONDS = 0
checkpoint.Checkpoint.is_due = lambda self: True
save_file, advance, begins = archive.save_file, wave.Waves._advance, []
def dying(tensors, path, metadata):
    if kill == "kill" and begins[-1] == 4:  # in the middle of saving step 5
        path.write_bytes(b"half a file")
        os.kill(os.getpid(), signal.SIGKILL)
    save_file(tensors, path, metadata)
def spying(self, *args):
    begins.append(self.step)
    advance(self, *args)
archive.save_file, wave.Waves._advance = dying, spying
def loss(params, batch, key):
    kept = jax.random.bernoulli(key, 0.8, batch[0].shape)
    return line_loss(params, (batch[0] * kept, batch[1]))
result = jd.sweep(loss, *regression(), learning_rates=[0.1, 1e30, 0.01], batch_size=5, steps=7,
                  seeds=2, schedule="cosine", engine=engine, checkpoint=folder or None)
bits = b"".join(x.tobytes() for x in jax.tree.leaves(result.parts[0].outcome))
print(begins[0], hashlib.sha256(bits).hexdigest())
"""


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_a_kill_in_mid_save_resumes_to_the_same_bits(engine, tmp_path):
    killed = start_python(KILLED, tmp_path, engine, "kill")
    unbroken = start_python(KILLED, "", engine, "")
    killed.communicate(timeout=200)
    assert killed.returncode == -signal.SIGKILL
    resumed = output_of(start_python(KILLED, tmp_path, engine, "")).split()
    assert resumed == ["4", output_of(unbroken).split()[1]]
    assert {path.name for path in tmp_path.iterdir()} <= {"job.safetensors", ".jaxdescent.lock"}


@cpu_only
@pytest.mark.parametrize(
    ("call", "options"),
    [
        (jd.fit, {"learning_rate": 0.1, "patience": 9}),
        (
            jd.sweep,
            {
                "learning_rates": np.geomspace(1e-3, 1, 40),
                "prune": 1,
                "keep": "best",
                "memory": 20_000,
                "history_length": 3,
            },
        ),
        (jd.sweep, {"learning_rates": [0.1, 0.2], "grid": {"nesterov": [False, True]}}),
        (jd.tune, {"max_rates": 16}),
        (jd.compare, {"optimizers": ["sgd"], "max_rates": 8, "seeds": 1, "fresh_seeds": 2}),
    ],
)
def test_every_call_resumes_after_every_few_chunks(call, options, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "BRIEFEST_CHUNK_SECONDS", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda self: True)

    def outcome(**more):
        result = call(line_loss, PARAMS, DATA, batch_size=11, epochs=2, **options, **more)
        result = result.finals["sgd"] if call is jd.compare else result
        return result if call is jd.fit else [part.outcome for part in result.parts]

    expected, save, saves = outcome(), checkpoint.Checkpoint.save, []

    def crashing(self, progress):
        save(self, progress)
        saves.append(progress)
        if len(saves) % 3 == 0:
            raise ConnectionError

    monkeypatch.setattr(checkpoint.Checkpoint, "save", crashing)
    for _ in range(100):
        try:
            outcome(checkpoint=tmp_path)
            break
        except ConnectionError:
            continue
    monkeypatch.setattr(wave.Waves, "_advance", None)  # all is done, so nothing more may run
    assert len(saves) > 3
    chex.assert_trees_all_equal(outcome(checkpoint=tmp_path), expected)


CALL = {
    "loss": line_loss,
    "params": PARAMS,
    "data": DATA,
    "learning_rates": [0.1],
    "batch_size": 5,
    "epochs": 1,
}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"learning_rates": [0.2]}, "learning_rates"),
        ({"data": (DATA[0], DATA[1] + 1)}, "data"),
        ({"loss": lambda p, b: 2 * line_loss(p, b)}, "loss"),
        ({"batch_size": 4}, "batch_size"),
        ({"optimizer": optax.lion}, "optimizer"),
        ({"seeds": [1, 2]}, "seeds"),
        ({"schedule": "linear"}, "schedule"),
    ],
)
def test_another_call_is_refused_and_the_checkpoint_is_untouched(change, name, tmp_path):
    jd.sweep(**CALL, checkpoint=tmp_path)
    before = (tmp_path / "job.safetensors").read_bytes()
    with pytest.raises(ValueError, match=f"different [^.]*{name}"):
        jd.sweep(**CALL | change, checkpoint=tmp_path)
    assert (tmp_path / "job.safetensors").read_bytes() == before


def test_a_folder_in_use_is_refused(tmp_path):
    with (
        filelock.FileLock(tmp_path / ".jaxdescent.lock"),
        pytest.raises(RuntimeError, match="in use"),
    ):
        jd.sweep(**CALL, checkpoint=tmp_path)


@cpu_only
@pytest.mark.parametrize("where", ["_advance", "finish"])
def test_ctrl_c_saves_first_even_between_two_tiles_of_a_chunk(where, tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    monkeypatch.setattr(plan, "BRIEFEST_CHUNK_SECONDS", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda self: False)
    call = CALL | {"learning_rates": [0.1, 1e30], "seeds": 6, "epochs": 8, "engine": "xla"}
    monkeypatch.setattr(study, "this_machine", lambda m: this_machine(m)._replace(widest=2))
    advance, advanced, pressed = wave.Waves._advance, [], threading.Semaphore()
    monkeypatch.setattr(wave.Waves, "_advance", lambda *args: advanced.append(advance(*args)))
    expected, unbroken, method = (
        jd.sweep(**call).parts[0].outcome,
        len(advanced),
        getattr(wave.Waves, where),
    )

    def pressing(*args):
        if len(advanced) > unbroken // 2 and pressed.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        return method(*args)

    advanced.clear()
    monkeypatch.setattr(wave.Waves, where, pressing)
    with pytest.raises(jd.Interrupted):
        jd.sweep(**call, checkpoint=tmp_path)
    chex.assert_trees_all_equal(jd.sweep(**call, checkpoint=tmp_path).parts[0].outcome, expected)
    assert len(advanced) == unbroken  # nothing was done twice


def asking(function, *args):
    shape = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(
        lambda *x: np.float32(function(*x)), shape, *args, vmap_method="sequential"
    )


@pytest.mark.parametrize("part", ["loss", "gradient", "schedule", "projection"])
def test_a_callback_that_now_returns_something_else_is_refused(part, tmp_path):
    box = {part: 1.0}

    def factor(name, step):  # the same at the first step and at the last
        return asking(lambda step: box.get(name, 1) if 0 < step < 3 else 1, step)

    def f(w, training, step):
        return (w - (factor("gradient", step) if training else factor("loss", step - 2))) ** 2

    options = {
        "schedule": {"schedule": lambda step: factor("schedule", step)},
        "projection": {"projection": lambda w: asking(lambda w: min(w, box[part] / 4), w)},
    }

    def call():
        loss = (lambda w: (w - 1) ** 2) if part in options else f
        more = options.get(part, {}) | {"optimizer": "sgd", "learning_rate": 0.1}
        return jd.minimize(loss, 0.0, steps=4, checkpoint=tmp_path, **more).params

    assert call() == call() > 0
    box[part] = 2.0
    with pytest.raises(ValueError, match=r"different code in a callback.*assume_same='code'"):
        call()


def test_long_work_is_not_repeated_for_a_callback(monkeypatch):
    def call(steps, **more):
        return jd.minimize(lambda w: (w - asking(lambda: 1)) ** 2, 0.0, steps=steps, **more)

    monkeypatch.setattr(recheck, "MOST_SECONDS", 0)
    first = call(4)
    assert call(8, resume=first, assume_same="code").params == call(8).params
    with pytest.raises(ValueError, match=r"would take.*assume_same='code'"):
        call(8, resume=first)


def test_a_run_that_failed_is_not_kept_once_its_cause_is_gone(tmp_path):
    def target(w):
        if w > limit:
            raise OSError("no disk")
        return 1

    def call():
        def loss(w):
            return (w - asking(target, jax.lax.stop_gradient(w))) ** 2

        options = {"optimizer": "sgd", "learning_rates": [0.001, 0.1], "steps": 40}
        return jd.sweep(loss, 0.0, checkpoint=tmp_path, **options).status.ravel().tolist()

    limit = 0.5
    assert call() == call() == ["finished", "failed"]
    limit = 2
    with pytest.raises(ValueError, match="different code in a callback"):
        call()
