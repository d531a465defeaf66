from lightrft_like.kernels.cuda.flash import kernel_for  # noqa: F401  # ALIAS
