"""The one place where the core names the checks. Each is imported only if `checks` asks for it.

A check's module has `for_run(run)`, which returns a `Check`, or `for_metric(adapter)`, which returns a
`MetricObserver`, or both. Either may return None where it has nothing to do. Hooks are called in this order.
Under `devicesafe run` the module is imported with torch, so it must not import `_core.metrics`, and with that
torchmetrics, before a metric needs it.
"""

CHECKS = {
    "ops": "devicesafe._checks.ops",
    "compiled": "devicesafe._checks.compiled",
    "precision": "devicesafe._checks.precision",
    "functions": "devicesafe._checks.functions",
    "ranks": "devicesafe._checks.ranks",
    "logged": "devicesafe._checks.logged",  # last, since it asks what the others have warned of
}
