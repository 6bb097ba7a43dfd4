"""Draws the lessons' mechanisms into notebooks/drawings. Their alt text stands in the lessons."""

from pathlib import Path

from labkit.course.svg import Drawing

FOLDER = Path(__file__).parents[1] / "notebooks" / "drawings"
TIME_KEY = {"step": "a step", "wait": "waiting", "read": "reading a batch"}


def process_tree():
    d = Drawing(330)
    d.box(330, 20, 200, 56, "*launcher\npython train.py", "other")
    for rank, x in enumerate((90, 530)):
        d.box(x, 125, 240, 60, f"*rank {rank}\na copy of the model", "rank")
        d.arrow((430, 76), (x + 120, 123))
        for worker, left in enumerate((x - 60, x + 130)):
            d.box(left, 250, 170, 60, f"*worker {worker}\nreads samples", "worker")
            d.arrow((left + 85, 250), (x + 80 + 80 * worker, 187), dashed=True)
        d.label(x + 120, 232, "batches")
    d.label(270, 85, "starts")
    d.arrow((332, 148), (528, 148), dashed=True)
    d.arrow((528, 164), (332, 164), dashed=True)
    d.label(430, 138, "gradients")
    return d


def inside_a_loader():
    d = Drawing(400)
    d.box(15, 15, 830, 130, "", "rank")
    d.label(28, 40, "*the rank", "start")
    d.box(30, 55, 175, 72, "*1. sampler\n[7, 2]  [0, 5]  [3, 6]", "data")
    d.box(690, 55, 140, 72, "*5. pin\n(if asked to)", "data")
    d.box(480, 55, 175, 72, "*6. put in order\n0, 1, 2, ...", "data")
    d.box(270, 55, 175, 72, "*7. your loop\nfor batch in loader", "step")
    d.arrow((690, 91), (657, 91))
    d.arrow((480, 91), (447, 91))
    for worker, y in enumerate((185, 290)):
        queued = ("[7, 2]  [3, 6]", "[0, 5]")[worker]
        d.box(95, y, 165, 72, f"*2. index queue\n{queued}", "other")
        d.arrow((70 - 20 * worker, 127), (70 - 20 * worker, y + 36), (93, y + 36))
        d.box(300, y, 250, 72, f"*3. worker {worker}\ndataset[index], then collate", "worker")
        d.arrow((260, y + 36), (298, y + 36))
        d.arrow((550, y + 36), (598, y + 36))
    d.box(
        600,
        185,
        230,
        177,
        "*4. one result queue\nbatch 1, batch 0, ...\n\nThe tensors lie in\nshared memory.",
        "shared",
    )
    d.arrow((760, 185), (760, 129))
    return d


def strip(d, y, name, blocks, unit=34):
    """One row of a time axis. A block is its start, its length, its kind and its text."""
    d.label(135, y + 22, name, "end")
    for start, length, kind, text in blocks:
        d.box(150 + unit * start, y, unit * length, 32, str(text), kind)


def reading_and_stepping():
    d = Drawing(430)
    d.label(20, 30, "*No workers: reading and stepping take turns", "start")
    reads = [(4 * n, 3, "read", n) for n in range(5)]
    strip(d, 42, "rank", reads + [(4 * n + 3, 1, "step", n) for n in range(5)])
    d.label(20, 112, "*One worker: the rank still waits for most of the time", "start")
    waits = [(0, 3, "wait", ""), *((3 * n + 4, 2, "wait", "") for n in range(5))]
    strip(d, 124, "rank", waits + [(3 * n + 3, 1, "step", n) for n in range(6)])
    strip(d, 162, "worker 0", [(3 * n, 3, "read", n) for n in range(6)])
    d.label(20, 232, "*Three workers: a read takes three steps, so they just keep up", "start")
    strip(d, 244, "rank", [(0, 3, "wait", ""), *((n + 3, 1, "step", n) for n in range(17))])
    for worker in range(3):
        reads = [(3 * n, 3, "read", 3 * n + worker) for n in range(6)]
        strip(d, 282 + 36 * worker, f"worker {worker}", reads)
    d.key(415, TIME_KEY)
    d.label(830, 415, "time →", "end")
    return d


def all_reduce():
    d = Drawing(300)
    titles = (
        "1. same weights",
        "2. backward()",
        "3. all-reduce",
        "4. divide by 2",
        "5. step, lr = 0.1",
    )
    for column, title in enumerate(titles):
        d.label(95 + 168 * column, 32, f"*{title}")
    for rank, (y, gradient) in enumerate(((55, "[2, 6]"), (185, "[4, −2]"))):
        texts = (
            "weights\n[1.0, 1.0]",
            f"gradient\n{gradient}",
            "sum\n[6, 4]",
            "mean\n[3, 2]",
            "weights\n[0.7, 0.8]",
        )
        for column, text in enumerate(texts):
            d.box(35 + 168 * column, y, 120, 80, f"*rank {rank}\n{text}", "rank")
            if column:
                d.arrow((168 * column - 13, y + 40), (33 + 168 * column, y + 40))
    d.arrow((323, 120), (369, 200), dashed=True)
    d.arrow((323, 200), (369, 120), dashed=True)
    d.label(
        430,
        288,
        "The gradients differ because each rank has its own batch. After the all-reduce, nothing differs.",
    )
    return d


def dealing_indices():
    d = Drawing(340)
    order = [4, 0, 5, 3, 2, 6, 1]
    d.label(20, 48, "*1. shuffle\nalike on every rank", "start")
    d.label(20, 118, "*2. pad\nto a multiple of 3", "start")
    d.label(20, 196, "*3. deal\nlike cards", "start")
    for place, index in enumerate(order + order[:2]):
        x = 300 + 60 * place
        kind = "data" if place < len(order) else "private"
        if place < len(order):
            d.box(x, 32, 48, 42, str(index), kind)
        d.box(x, 102, 48, 42, str(index), kind)
        y = 172 + 44 * (place % 3)
        d.box(x, y, 48, 38, str(index), "rank" if kind == "data" else kind)
        d.arrow((x + 24, 144), (x + 24, y - 2))
    for rank in range(3):
        d.label(285, 197 + 44 * rank, f"rank {rank}", "end")
    d.key(325, {"private": "a repeat, which makes the shares equal"})
    return d


def start_methods():
    d = Drawing(330)
    for x, name in ((20, "fork"), (305, "spawn"), (590, "forkserver")):
        d.label(x + 125, 30, f"*{name}")
        d.box(x, 45, 250, 56, "*rank\ntorch, the dataset", "rank")
    d.arrow((145, 101), (145, 213))
    d.label(155, 160, "is cloned", "start")
    d.box(20, 215, 250, 98, "*worker\nshares the rank's torch\nand its dataset", "worker")
    d.arrow((430, 101), (430, 213), dashed=True)
    d.label(440, 150, "the dataset,\npickled", "start")
    d.box(
        305,
        215,
        250,
        98,
        "*worker, a new Python\nimports your script and torch,\nthen unpickles the dataset",
        "worker",
    )
    d.box(590, 125, 150, 56, "*server\nimports, once", "other")
    d.arrow((665, 101), (665, 123))
    d.arrow((665, 181), (665, 213))
    d.label(675, 203, "is cloned", "start")
    d.arrow((830, 101), (830, 213), dashed=True)
    d.label(822, 150, "dataset,\npickled", "end")
    d.box(
        590,
        215,
        250,
        98,
        "*worker\nshares the server's imports,\nthen unpickles the dataset",
        "worker",
    )
    return d


def blocking_pipe():
    d = Drawing(350)
    d.label(20, 30, "*A large pickle: the rank cannot go on until the worker has read it", "start")
    strip(d, 42, "rank", [(6 * n, 6, "wait", f"writes to worker {n}") for n in range(3)])
    for n in range(3):
        strip(
            d,
            78 + 34 * n,
            f"worker {n}",
            [(6 * n, 4, "worker", "imports"), (6 * n + 4, 2, "other", "reads")],
        )
    d.label(
        20, 212, "*A pickle that fits in the pipe: the workers import at the same time", "start"
    )
    strip(d, 224, "rank", [(0, 0.6, "rank", ""), (0.6, 4, "wait", "waits")])
    for n in range(2):
        strip(d, 260 + 34 * n, ("worker 0", "the others")[n], [(0.3 * n, 4, "worker", "imports")])
    d.label(830, 335, "time →", "end")
    return d


def shared_pages():
    d = Drawing(330)
    for x, name, kind, own in (
        (20, "rank", "rank", 2),
        (305, "worker 0", "worker", 1),
        (590, "worker 1", "worker", 1),
    ):
        figures = f"RSS = {own} + 6 = {own + 6}\nPSS = {own} + 6/3 = {own + 2}\nUSS = {own}"
        d.box(x, 105, 250, 105, f"*{name}\n{figures}", kind)
        d.arrow((x + 125, 105), (430 + (x - 305) / 2.2, 68))
        d.arrow((x + 125, 210), (x + 125, 233))
        for page in range(own):
            d.box(x + 127 - 23 * own + 46 * page, 235, 42, 42, "", "private")
    for page in range(6):
        d.box(294 + 46 * page, 24, 42, 42, "", "shared")
    d.key(312, {"shared": "a shared page", "private": "a private page"})
    d.label(840, 312, "*10 pages in all.  RSS adds up to 22, PSS to 10.", "end")
    return d


def copy_on_read():
    d = Drawing(300)
    d.label(20, 30, "*A list: each object has a count, which reading changes", "start")
    d.label(20, 175, "*One array: a single count, far from the data", "start")
    for page in range(3):
        x = 20 + 280 * page
        d.box(x, 45, 260, 62, "", "private" if page == 1 else "shared")
        for item in range(2):
            count = "1→2" if (page, item) == (1, 0) else "1"
            d.box(x + 10 + 124 * item, 57, 50, 38, count, "other")
            d.box(x + 60 + 124 * item, 57, 66, 38, "data", "data")
        d.box(x, 190, 260, 62, "", "shared" if page else "private")
        d.box(
            x + 10,
            202,
            240 if page else 50,
            38,
            "data  data  data  data" if page else "1→2",
            "data" if page else "other",
        )
    d.label(430, 132, "Reading one object copies its whole page. Each page has such objects.")
    d.key(
        285, {"shared": "a shared page", "private": "a copied page", "other": "a reference count"}
    )
    return d


def contexts():
    d = Drawing(340)
    for rank, x in enumerate((20, 450)):
        d.box(x, 20, 120, 56, f"*rank {rank}", "rank")
        for worker in range(2):
            d.box(x + 135 * (worker + 1), 20, 120, 56, f"*worker {worker}", "worker")
    d.box(20, 170, 560, 115, "", "gpu")
    d.box(610, 170, 230, 115, "", "gpu")
    d.label(300, 275, "*GPU 0")
    d.label(725, 275, "*GPU 1")
    d.box(32, 185, 100, 62, "context\n+ model", "rank")
    d.box(675, 185, 100, 62, "context\n+ model", "rank")
    d.arrow((80, 76), (82, 183))
    d.arrow((510, 76), (720, 183))
    for place, source in enumerate((215, 350, 645, 780)):
        d.box(142 + 109 * place, 185, 100, 62, "context", "worker")
        d.arrow((source, 76), (192 + 109 * place, 183), dashed=True)
    d.label(
        430,
        318,
        "A worker that touches CUDA gets a context too. It has chosen no GPU, so it lands on GPU 0.",
    )
    return d


def two_ranks():
    d = Drawing(260)
    d.label(20, 30, "*One rank: 4 steps cover 4 batches", "start")
    strip(d, 42, "rank 0", [(4 * n, 4, "step", f"batch {n}") for n in range(4)])
    d.label(20, 118, "*Two ranks: 4 steps take a little longer, but cover 8 batches", "start")
    for rank in range(2):
        steps = [(4.8 * n, 4, "step", f"batch {2 * n + rank}") for n in range(4)]
        strip(
            d,
            130 + 38 * rank,
            f"rank {rank}",
            steps + [(4.8 * n + 4, 0.8, "gpu", "") for n in range(4)],
        )
    d.key(240, {"step": "forward and backward", "gpu": "the all-reduce"})
    d.label(830, 240, "time →", "end")
    return d


def slow_rank():
    d = Drawing(190)
    for n in range(3):
        left = 6.6 * n
        strip(
            d, 30, "rank 0", [(left, 3, "read", "upload"), (left + 3, 3, "step", f"batch {2 * n}")]
        )
        strip(
            d,
            72,
            "rank 1",
            [(left, 3, "step", f"batch {2 * n + 1}"), (left + 3, 3, "sync", "waits")],
        )
        d.box(150 + 34 * (left + 6), 30, 20, 74, "", "gpu")
    d.key(145, {"read": "work on one rank only", "step": "forward and backward"})
    d.key(173, {"sync": "waiting for rank 0", "gpu": "the all-reduce, which needs every rank"})
    d.label(830, 145, "time →", "end")
    return d


def dealing_shards():
    d = Drawing(310)
    d.label(20, 48, "*1. shuffle the shards\nalike in every reader", "start")
    d.label(20, 130, "*2. deal them\nto the readers", "start")
    for reader in range(4):
        y = 108 + 46 * reader
        d.box(200, y, 175, 38, f"rank {reader % 2}, worker {reader // 2}", "worker")
    for place, shard in enumerate((4, 0, 5, 3, 2, 1)):
        x = 395 + 76 * place
        y = 108 + 46 * (place % 4)
        d.box(x, 28, 68, 42, f"shard {shard}", "data")
        d.box(x, y, 68, 38, f"shard {shard}", "rank")
        d.arrow((x + 34, 70), (x + 34, y - 2))
    d.label(840, 303, "6 shards: each worker 0 gets two, and each worker 1 gets one", "end")
    return d


def the_gil():
    d = Drawing(330)
    d.label(20, 30, "*Python code holds the GIL: the threads take turns", "start")
    for thread in range(2):
        turns = [(2.5 * n, 2.5, "read" if n % 2 == thread else "wait", "") for n in range(8)]
        strip(d, 42 + 38 * thread, f"thread {thread}", turns)
    d.label(20, 160, "*Decoding or reading a file frees the GIL: the threads work at once", "start")
    for thread in range(2):
        blocks = [(0, 0.5, "wait", "")] * thread
        for n in range(2):
            left = 5 * n + 0.5 * thread
            blocks += [(left, 0.5, "read", ""), (left + 0.5, 4.5, "shared", "")]
        strip(d, 172 + 38 * thread, f"thread {thread}", blocks)
    d.key(285, {"read": "runs Python, with the GIL", "wait": "waits for the GIL"})
    d.key(313, {"shared": "works without the GIL"})
    d.label(830, 313, "time →", "end")
    return d


def threads_on_cores():
    d = Drawing(320)
    d.label(
        20,
        30,
        "*Two jobs with 2 threads each: a thread waits for a partner that has no core",
        "start",
    )
    for core, jobs in enumerate(("AB", "BA")):
        blocks = []
        for turn in range(4):
            job = jobs[turn % 2]
            kind = "rank" if job == "A" else "gpu"
            blocks += [
                (5 * turn, 1.4, kind, f"{job}{core + 1}"),
                (5 * turn + 1.4, 3.6, "wait", "waits"),
            ]
        strip(d, 44 + 38 * core, f"core {core}", blocks)
    d.label(20, 172, "*Two jobs with 1 thread each: nobody waits", "start")
    for core, (job, kind) in enumerate((("A", "rank"), ("B", "gpu"))):
        strip(d, 186 + 38 * core, f"core {core}", [(2.5 * n, 2.5, kind, job) for n in range(8)])
    d.key(
        298, {"rank": "job A computes", "gpu": "job B computes", "wait": "busy, but only waiting"}
    )
    d.label(830, 298, "time →", "end")
    return d


def copied_lock():
    d = Drawing(290)
    for x, name, kind in ((20, "the rank", "rank"), (500, "the forked worker", "worker")):
        d.box(x, 20, 340, 250, "", kind)
        d.label(x + 170, 48, f"*{name}")
        d.box(x + 100, 195, 140, 56, "*LOCK\nheld", "private")
    d.box(32, 65, 150, 62, "main thread\ncalls fork", "data")
    d.box(198, 65, 150, 62, "library's thread\nholds the lock", "data")
    d.arrow((273, 127), (220, 193))
    d.label(258, 172, "will release", "start")
    d.box(512, 65, 150, 62, "main thread\nwants the lock", "data")
    d.box(678, 65, 150, 62, "this thread was\nnot copied", "other")
    d.arrow((587, 127), (640, 193), dashed=True)
    d.label(600, 160, "waits\nfor ever", "end")
    d.arrow((362, 145), (498, 145))
    d.label(430, 135, "*fork")
    return d


def where_faults_are():
    d = Drawing(250)
    parts = (
        (
            "*sampler\nwhich indices?",
            "data",
            "repeats on two ranks\nthe same order\nuneven batches",
        ),
        ("*workers\nhow started?", "worker", "slow start\ncopied dataset\nthe same noise"),
        ("*queue\nhow full?", "shared", "empty: the rank waits\nfull: shared memory\nruns out"),
        ("*rank\ntrains", "rank", "too many threads\nkept losses\na stray context"),
    )
    for place, (text, kind, faults) in enumerate(parts):
        x = 20 + 213 * place
        d.box(x, 25, 180, 72, text, kind)
        if place:
            d.arrow((x - 33, 61), (x - 2, 61))
        d.label(x + 90, 130, faults)
    d.label(
        430, 225, "Follow a batch from left to right, and ask these questions of your own script."
    )
    return d


DRAWINGS = (
    *(process_tree, inside_a_loader, reading_and_stepping, all_reduce, dealing_indices),
    *(start_methods, blocking_pipe, shared_pages, copy_on_read, contexts),
    *(
        two_ranks,
        slow_rank,
        threads_on_cores,
        dealing_shards,
        the_gil,
        copied_lock,
        where_faults_are,
    ),
)

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for drawing in DRAWINGS:
        file = FOLDER / f"{drawing.__name__.replace('_', '-')}.svg"
        file.write_text(drawing().svg(), encoding="utf-8")
