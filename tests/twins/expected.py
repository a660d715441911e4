"""What the twins may differ in."""

# Under any dispatch mode, torch takes the derivatives of these by another formula.
OTHER_FORMULA = set()
# (device, op): each was confirmed without devicesafe.
REAL_FAULTS = set()
# Stock ends the process on these.
STOCK_ABORTS = {}


def rounds_differently(case):
    return case.name in OTHER_FORMULA and case.setting.is_training


def is_real_fault(case, event):
    return (case.setting.device.type, event.op) in REAL_FAULTS


def cannot_run(case):
    return case.name in STOCK_ABORTS.get(case.setting.device.type, ())
