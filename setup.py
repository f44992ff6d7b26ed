import contextlib
import os
import re
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

C = Path("gluon_seeded/kernels/c")

kernels = Extension(
    "gluon_seeded.kernels._native",
    sources=sorted(map(str, C.glob("*.c"))),
    depends=sorted(map(str, C.glob("*.h"))),
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-pthread",
        # Generated values must not depend on the CPU or on the user's CFLAGS.
        "-fno-fast-math",
        "-ffp-contract=off",
        # Lets a square root be one instruction instead of a call to libm.
        "-fno-math-errno",
        # Lets loops that compare floats be vectorized.
        "-fno-trapping-math",
    ],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler, the NumPy kernels run
)


class BuildBesideTheSource(build_ext):
    """Python started in a clone imports the clone, so that needs the kernels too."""

    def run(self) -> None:
        super().run()
        with contextlib.suppress(Exception):  # the source may be read-only
            self.copy_extensions_to_source()


def mxnet_requirement() -> list[str]:
    """Nothing if another build of MXNet is installed: the CPU wheel would overwrite its files.

    pip hides the environment from a build, but runs it with that environment's Python.
    """
    schemes = [sysconfig.get_paths(), sysconfig.get_paths(f"{os.name}_user")]
    isolated = sys.prefix != sys.base_prefix  # a virtual environment does not see the user's folder
    folders = [paths[kind] for paths in schemes[: 2 - isolated] for kind in ("purelib", "platlib")]
    names = [dist.metadata["Name"] or "" for dist in metadata.distributions(path=folders)]
    if any(
        re.fullmatch(r"(aws.)?mxnet.(cu\d+(mkl)?|mkl|native)|aws.mxnet", n, re.I) for n in names
    ):
        return []
    return ['mxnet==1.9.1; python_version < "3.13"']


DEMO = ["scikit-learn"]
PLOT = ["matplotlib"]
PRETRAINED = [*DEMO, "huggingface_hub", "tokenizers<1"]  # for the examples alone

setup(
    name="gluon_seeded",
    version="0.1.0",
    description="Train MXNet Gluon networks without storing their weights",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["gluon_seeded*"]),
    include_package_data=False,
    package_data={"gluon_seeded": ["py.typed"]},
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildBesideTheSource},
    # MXNet 1.9.1 cannot run on NumPy 2, and Python 3.13 has no NumPy 1: it only reads files.
    python_requires=">=3.9",
    install_requires=[
        *mxnet_requirement(),
        'numpy>=1.23.5,<1.24; python_version < "3.12"',
        'numpy>=1.26,<2; python_version == "3.12"',
        'numpy; python_version >= "3.13"',
        'setuptools; python_version == "3.12"',  # MXNet imports distutils
    ],
    extras_require={
        "demo": DEMO,
        "plot": PLOT,
        "pretrained": PRETRAINED,
        "test": [*PRETRAINED, *PLOT, "pytest", "hypothesis", "scipy", "safetensors"],
        "notebooks": [*PRETRAINED, *PLOT, "ipykernel", "nbclient"],
        "lint": ["ruff==0.17.8", "mypy==2.5.0"],
    },
)
