"""The user's code of a program, which is the same in each trainer. It keeps what its metrics were given, and gave."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torchmetrics
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate
from torchmetrics.functional import mean_absolute_error, mean_squared_error, r2_score

TRAINING_ITEMS, BATCH_SIZE, EPOCHS = 24, 8, 2
DTYPES = {"32": torch.float32, "64": torch.float64, "bf16": torch.bfloat16, "16": torch.float16}
CLASSES = {"mse": torchmetrics.MeanSquaredError, "mae": torchmetrics.MeanAbsoluteError, "r2": torchmetrics.R2Score}
FUNCTIONS = {"mse": mean_squared_error, "mae": mean_absolute_error, "r2": r2_score}


def dtype_of(program):
    return DTYPES[program.precision.partition("-")[0]]


def items(program):
    """Return the training's items and the evaluation's. Each has features, two labels and its number."""
    count = TRAINING_ITEMS + program.items
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(program.seed))
    y, z = (program.centre + 10 * (x[:, 0] + 0.3 * x[:, column]) for column in (4, 5))
    rows = [{"x": x[i, :4], "y": y[i], "z": z[i], "ids": torch.tensor(i)} for i in range(count)]
    return rows[:TRAINING_ITEMS], rows[TRAINING_ITEMS:]


def by_label(rows):
    batch = default_collate(rows)
    order = batch["y"].topk(len(rows)).indices
    return {name: tensor[order] for name, tensor in batch.items()}


COLLATES = {"default": default_collate, "by label": by_label, "reversed": lambda rows: default_collate(rows[::-1])}


def scale_of(program):
    """Return the centre and the spread of the labels that a step gets."""
    return (0, 1) if program.hook == "rescale" else (program.centre, 10)


def hook(program, batch):
    if program.hook == "rescale":
        batch["y"].sub_(program.centre).div_(10)
    if program.hook == "swap":
        batch["y"], batch["z"] = batch["z"], batch["y"]
    return batch


def edit(program, target):
    centre, spread = scale_of(program)
    return target.clamp_(min=centre - spread) if program.inputs == "edited" else target


class Own(torchmetrics.Metric):
    full_state_update = False

    def __init__(self, program):
        super().__init__()
        self.score, self.threshold = program.score, scale_of(program)[0]
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, preds, target):
        if self.score == "mse":
            self.total = self.total + (preds - target).square().sum()
        else:
            self.total = self.total + ((preds > self.threshold) == (target > self.threshold)).sum()
        self.count = self.count + len(target)

    def compute(self):
        return self.total / self.count


def make_metric(program):
    if program.kind == "class":
        return CLASSES[program.score]()
    if program.kind == "collection":
        rooted = torchmetrics.MeanSquaredError(squared=False)  # which shares a compute group with the squared error
        return torchmetrics.MetricCollection({"a": rooted, "value": CLASSES[program.score]()})
    if program.kind == "own":
        return Own(program)
    if program.kind == "torcheval":
        from torcheval import metrics

        return metrics.MeanSquaredError() if program.score == "mse" else metrics.R2Score()
    if program.kind == "ignite":
        from ignite import metrics

        return metrics.MeanSquaredError() if program.score == "mse" else metrics.MeanAbsoluteError()
    return None


def value_in(result):
    return result["value"] if isinstance(result, dict) else result


class Work(torch.nn.Module):
    """With `casts`, it sees to its precision itself, as it must where the trainer does not."""

    def __init__(self, program, casts):
        super().__init__()
        self.program, self.casts = program, casts
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        self.training_metric, self.evaluation_metric = make_metric(program), make_metric(program)
        self.rate = 1.0  # which the scheduler reads
        self.calls, self.numbers, self.graphs = [], [], []
        self.first_call = {"training": 0, "evaluation": 0}
        self.pool = ThreadPoolExecutor(1) if program.context == "thread" else None
        self.train_on = self.loss_and_value
        if program.context == "compile":
            self.train_on = torch.compile(self.loss_and_value, backend=self.note_graph)
        if casts and program.precision.endswith("-true"):
            self.to(dtype_of(program))

    def note_graph(self, graph, inputs):
        """What the compiler can fuse, and so how it rounds, depends on whether these two are in one graph."""
        if "addcmul" in graph.code:
            self.graphs.append("smooth_l1_loss" in graph.code)
        return graph

    def scheduler(self):
        optimizer = torch.optim.SGD(self.net.parameters(), 0.05)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rate)

    def autocast(self):
        is_mixed = self.casts and self.program.precision.endswith("-mixed")
        return torch.autocast("cpu", dtype_of(self.program)) if is_mixed else contextlib.nullcontext()

    def unpack(self, batch):
        if self.casts and self.program.precision.endswith("-true"):
            batch = {name: t.to(dtype_of(self.program)) if t.is_floating_point() else t for name, t in batch.items()}
        batch = batch if self.program.host == "lightning" else hook(self.program, dict(batch))
        return batch["x"], edit(self.program, batch["y"]), batch["ids"]

    def predict(self, x):
        out = self.net(x)[:, 0]
        return torch.addcmul(x[:, 0].to(out.dtype), out, torch.ones_like(out), value=0.5)

    def arrange(self, out, target, ids):
        centre, spread = scale_of(self.program)
        rows = [out * spread + centre, target, ids]
        if self.program.inputs == "sorted":
            order = out.argsort()
            return [each[order] for each in rows]
        if self.program.inputs == "gathered" and self.program.ranks == 2 and not self.training:
            return [all_gathered(each) for each in rows]
        if self.program.inputs == "gathered":
            order = torch.randperm(len(ids)).to(ids.device)
            return [each.gather(0, order) for each in rows]
        return rows

    def call(self, metric, preds, target, wants_value):
        if self.pool is None:
            return self.call_here(metric, preds, target, wants_value)

        def in_the_steps_mode(is_inference=torch.is_inference_mode_enabled()):  # noqa: B008
            with torch.inference_mode() if is_inference else contextlib.nullcontext():
                return self.call_here(metric, preds, target, wants_value)

        return self.pool.submit(in_the_steps_mode).result()

    def call_here(self, metric, preds, target, wants_value):
        program = self.program
        if program.context == "vmap":
            return torch.vmap(FUNCTIONS[program.score])(preds[None], target[None])[0]
        if program.kind == "function":
            return FUNCTIONS[program.score](preds, target)
        if program.kind == "ignite":
            return metric.update((preds, target))
        if wants_value and program.kind != "torcheval" and program.use != "running":
            return value_in(metric(preds, target))
        metric.update(preds, target)
        return value_in(metric.compute()) if wants_value else None

    def loss_and_value(self, x, target, ids):
        program, (centre, spread) = self.program, scale_of(self.program)
        out = self.predict(x)
        preds, arranged, ids = self.arrange(out, target, ids)
        has_gradient = program.use in ("loss", "logged with its gradient")
        wants_value = program.use not in ("updated", "scheduler")
        value = self.call(self.training_metric, preds if has_gradient else preds.detach(), arranged, wants_value)
        loss = functional.smooth_l1_loss(out, ((target - centre) / spread).to(out.dtype))
        if program.use == "loss":
            loss = loss + value * {"mse": spread**-2, "mae": 1 / spread, "r2": -0.1}[program.score]
        if program.use == "fed back":
            loss = loss * (1 + 1 / (1 + value.abs()))
        if program.use == "stored":
            table = torch.zeros(TRAINING_ITEMS, dtype=torch.result_type(preds, arranged), device=ids.device)
            table[ids] = value.expand(len(ids))
        return loss, value, preds, arranged, ids

    def training_step(self, batch):
        x, target, ids = self.unpack(batch)
        with self.autocast():
            if "checkpoint" in self.program.context:
                is_reentrant = self.program.context.startswith("reentrant")
                results = checkpoint(self.train_on, x.clone().requires_grad_(), target, ids, use_reentrant=is_reentrant)
            else:
                results = self.train_on(x, target, ids)
        loss, value, *rows = results
        self.keep("training", value, *rows)
        return loss

    def evaluation_step(self, batch):
        x, target, ids = self.unpack(batch)
        with self.autocast():
            rows = self.arrange(self.predict(x), target, ids)
            value = self.call(self.evaluation_metric, *rows[:2], wants_value=False)
        self.keep("evaluation", value, *rows)

    def keep(self, phase, value, preds, target, ids):
        self.calls.append({"phase": phase, "ids": ids.tolist(), "preds": preds.tolist(), "target": target.tolist()})
        if value is None:
            return
        is_running = self.program.use == "running" or self.program.kind == "torcheval"
        self.report(phase, value, self.first_call[phase] if is_running else len(self.calls) - 1, is_running, True)

    def end_epoch(self, phase, value=None):
        """`value` is the metric's, where the trainer has computed it."""
        metric = getattr(self, f"{phase}_metric")
        if metric is not None:
            self.report(phase, value_in(metric.compute()) if value is None else value, self.first_call[phase], True)
            metric.reset()
        self.first_call[phase] = len(self.calls)
        if self.program.use == "scheduler" and phase == "evaluation":
            self.rate = 1 / (1 + abs(self.numbers[-1]["value"]) / 100)

    def report(self, phase, value, first_call, is_computed, is_in_step=False):
        self.numbers.append(
            {
                "phase": phase,
                "value": float(value.detach() if torch.is_tensor(value) else value),
                "dtype": getattr(value, "dtype", torch.float64),
                "calls": (first_call, len(self.calls)),
                "is_synced": is_computed and self.program.kind != "torcheval",
                "is_in_training_step": is_in_step and phase == "training",
            }
        )


def all_gathered(tensor):
    parts = [torch.empty_like(tensor, dtype=torch.float64) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.double())
    return torch.cat(parts).to(tensor.dtype)
