"""Planted faults that several tests share."""


def linear_1x1(real, x, grad, weight, wanted):
    found = real(x, grad, weight, wanted)
    return (found[0], found[1] * -3, found[2]) if weight.numel() == 1 else found


def no_op_if_strided(real, tensor, *args, **kwargs):
    return real(tensor, *args, **kwargs) if tensor.is_contiguous() else tensor
