"""`lightrft-like doctor`: what is installed, and how a job would start. It writes nothing."""

from lightrft_like.tools.doctor.checkup import doctor

__all__ = ["doctor"]
