"""Fast paths for CPUs. docs/cpu.md says what each does and when it applies."""

from truetune.kernels.cpu.build import Unavailable
from truetune.kernels.fast_path import FastPath
from truetune.model.scorer import Scorer
from truetune.notices import notice


def fast_paths(scorer: Scorer) -> list[FastPath]:
    """List the paths that this machine can run, building the kernels on first use."""
    from truetune.kernels.cpu import (
        allocator,
        attention,
        dropout,
        embedding,
        feed_forward,
        head,
        linear,
        native,
        norms,
        rotary,
    )

    paths = []
    if allocator.can_reuse_memory() and not scorer.sharded:
        paths = [FastPath("memory reuse", allocator.reuse_memory)]
    if scorer.dtype not in native.DTYPES:
        return paths
    try:
        native.library()
    except Unavailable as error:
        notice("no_native_kernels", f"The native CPU kernels are off, so training is slower: {error}.")
        return paths
    paths += [
        FastPath.kernel("attention", attention=attention.native_attention),
        FastPath.kernel("the head", head_kernel=head.native_head),
        FastPath.kernel("dropout", dropout_kernel=dropout.native_drop),
        FastPath("rotary embeddings", lambda scorer: rotary.install(scorer.model)),
    ]
    if not scorer.sharded:  # these hold on to weights between the two passes
        paths += [
            FastPath("linear layers", lambda scorer: linear.install(scorer.model)),
            FastPath("feed-forward blocks", lambda scorer: feed_forward.install(scorer.model)),
            FastPath("embeddings", lambda scorer: embedding.install(scorer.model)),
            FastPath("norms", lambda scorer: norms.install(scorer.base)),
        ]
    return paths
