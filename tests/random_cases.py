"""Seeded random cases of every op, for sizes and options that the table does not list."""

import math
import random

import cases

CHANNELS = (1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 33, 48, 64, 70, 130)


def draw(seed, largest=24, most_channels=130):
    rng = random.Random(seed)
    channels = [count for count in CHANNELS if count <= most_channels]
    shape = (rng.choice((1, 2, 3, 5)), rng.choice(channels), *_sizes(rng, largest))
    makers = (_blur, _max_blur, _polyphase, _unpool, _power, _conv, _conv, _conv, _polyphase_conv)
    return rng.choice(makers)(rng, f"seed-{seed}", shape, channels)


def _sizes(rng, largest):
    return (rng.randint(1, rng.choice((4, largest, largest))) for _ in range(2))


def _taps(rng):
    return tuple(rng.uniform(0.1, 1) for _ in range(rng.choice((1, 2, 3, 3, 3, 4, 5, 7, 11))))


def _stride(rng):
    return rng.choice((2, 2, 2, 1, (rng.randint(1, 4), rng.randint(1, 4))))


def _filter(rng):
    return {"taps": _taps(rng), "stride": _stride(rng), "padding_mode": rng.choice(cases.MODES)}


def _blur(rng, name, shape, _):
    options = _filter(rng)
    if rng.random() < 0.3:
        least = len(options["taps"]) // 2
        options["padding"] = tuple(rng.randint(least, least + 6) for _ in range(4))
    return cases.blur(name, shape, **options)


def _max_blur(rng, name, shape, _):
    kernel = tuple(rng.randint(1, min(4, size)) for size in shape[2:])
    padding = tuple(rng.randint(0, size // 2) for size in kernel)
    return cases.max_blur(name, shape, kernel_size=kernel, pool_padding=padding, **_filter(rng))


def _choice(rng):
    # Only zero padding never repeats a sample, and so never makes components tie.
    options = _filter(rng) | {"given": rng.random() < 0.5, "p": rng.choice((1, 2, math.inf))}
    if rng.random() < 0.4:
        options["taps"] = None
    if not options["given"] and options["taps"] is not None:
        options["padding_mode"] = "zeros"
    return options


def _polyphase(rng, name, shape, _):
    return cases.polyphase(name, shape, **_choice(rng))


def _unpool(rng, name, shape, _):
    size = tuple(rng.randint(1, 2 * length) for length in shape[2:])
    return cases.unpool(name, shape, output_size=rng.choice((None, size)))


def _power(rng, name, shape, _):
    exponent = tuple(rng.choice((1, size)) for size in shape[rng.randint(0, 4) :])
    return cases.power(name, shape, exponent, residual=rng.random() < 0.5)


def _weight(rng, shape, channels, kernel):
    inputs = shape[1]
    divisor = rng.choice([count for count in range(1, inputs + 1) if inputs % count == 0])
    groups = rng.choice((1, 1, inputs, divisor))
    per_group = rng.choice(channels if groups == 1 else (1, 1, 2, inputs // groups))
    return (groups * per_group, inputs // groups, *kernel), groups


def _conv(rng, name, shape, channels):
    kernel = rng.choice(((3, 3), (3, 3), (1, 1), (rng.randint(1, 5), rng.randint(1, 5))))
    weight, groups = _weight(rng, shape, channels, kernel)
    dilation = rng.choice((1, 1, 1, 2))
    padding = tuple((dilation * (size - 1) + 1) // 2 + (rng.random() < 0.1) for size in kernel)
    return cases.conv(
        name,
        shape,
        weight,
        bias=rng.random() < 0.5,
        padding=padding,
        dilation=dilation,
        groups=groups,
        placement=rng.choice(("before", "before", "after", "both", "erf")),
        blur_padding_mode=rng.choice(cases.MODES),
        **_filter(rng),
    )


def _polyphase_conv(rng, name, shape, channels):
    kernel = rng.choice(((3, 3), (3, 3), (1, 1), (5, 3)))
    weight, groups = _weight(rng, shape, channels, kernel)
    exponent = rng.choice((None, (shape[0], weight[0], 1, 1), (weight[0], 1, 1)))
    return cases.polyphase_conv(name, shape, weight, exponent, groups=groups, **_choice(rng))
