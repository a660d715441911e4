"""Naming the layer that an op belongs to, also in a backward pass whose forward pass was not watched."""

from __future__ import annotations

import re

from torch import nn
from torch.autograd.graph import Node

from devicesafe._compat import autograd
from devicesafe._dispatch import call_site
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.call_site import CallSite, CallSiteTracker

_MAX_DEPTH = 3  # nodes between a layer's op and its parameter, such as a transpose and a cast


def name_of(tracker: CallSiteTracker, site: CallSite, model: nn.Module | None, call: Call | None = None) -> str:
    node = autograd.current_node()
    if site.phase != "backward" or site.module is not None or node is None or site.label != node.name():
        return tracker.name(site, call)
    if model is not None and (owner := _owner_of_parameters(node, model)) is not None:
        return call_site.path_of(owner, model) or type(owner).__name__
    return "backward of " + re.sub(r"Backward\d*$", "", node.name())


def _owner_of_parameters(node: Node, model: nn.Module) -> nn.Module | None:
    """Return the module whose parameters are the direct inputs of the node."""
    nodes = [node]
    for _ in range(_MAX_DEPTH):
        nodes = [following for each in nodes for following, _ in each.next_functions if following is not None]
        leaves = {id(each.variable) for each in nodes if hasattr(each, "variable")}
        for module in model.modules() if leaves else ():
            if any(id(parameter) in leaves for parameter in module.parameters(recurse=False)):
                return module
        nodes = [each for each in nodes if len(each.next_functions) == 1]
    return None
