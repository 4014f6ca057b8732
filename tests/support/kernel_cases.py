"""One case for each kernel, on an input of any shape."""

from cases import blur, conv, max_blur, polyphase, polyphase_conv, power, unpool


def every_kernel(shape):
    name, channels = "x".join(map(str, shape)), shape[1]
    return [
        blur(name, shape),
        max_blur(name, shape, pool_padding=int(min(shape[2:]) < 2)),
        polyphase(name, shape),
        unpool(name, shape),
        power(name, shape, (channels, 1, 1)),
        conv(f"{name}-3x3", shape, (3, channels, 3, 3)),
        conv(f"{name}-1x1", shape, (3, channels, 1, 1)),
        conv(f"{name}-depthwise", shape, (channels, 1, 3, 3), groups=channels),
        polyphase_conv(name, shape, (3, channels, 3, 3), exponent=(3, 1, 1)),
    ]
