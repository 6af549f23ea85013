"""Packaging. Paddle is an extra because its CPU and GPU builds must not be installed together."""

import re
from pathlib import Path

from setuptools import find_packages, setup

PACKAGE = Path(__file__).parent / "loraga" / "__init__.py"
(VERSION,) = re.findall(r'^__version__ = "(.+)"', PACKAGE.read_text(encoding="utf-8"), re.MULTILINE)

setup(
    name="loraga",
    version=VERSION,
    description="LoRA-GA initialization for PaddleNLP models split across many devices",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10,<3.13",
    packages=[*find_packages(include=["loraga", "loraga.*", "trainer", "trainer.*"]), "loraga.recipes"],
    package_dir={"loraga": "loraga", "trainer": "trainer", "loraga.recipes": "configs"},
    package_data={
        "loraga": ["py.typed", "report/page.html", "data/tokens/chatml.jinja"],
        "loraga.recipes": ["*.yaml", "*/*.jsonl"],
    },
    install_requires=[
        "paddlenlp==3.0.0b4",
        # `import paddlenlp` fails without these two pins.
        "aistudio-sdk==0.2.6",
        "pyarrow>=21,<22",
        "protobuf<7",  # VisualDL, the stock Trainer's default logger, fails with 7
        "backports.zstd",
        "datasets",
        "filelock",
        "huggingface_hub",
        "jinja2>=3.1",
        "math-verify>=0.9",
        "matplotlib",
        "ml_dtypes",
        "numpy<2",
        "openpyxl",
        "psutil",
        "pydantic>=2.5,<3",
        "pyyaml",
        "requests",
        "safetensors",
        "sentencepiece<0.2.2",  # later ones need protobuf 7
        "tokenizers",
        "tqdm",
    ],
    extras_require={
        "cpu": ["paddlepaddle==3.3.1"],
        # Needs PaddlePaddle's own package index: see docs/install.md.
        "gpu": ["paddlepaddle-gpu>=3.3.1,<3.4"],
        "dev": [
            "build",
            "hypothesis",
            "mypy",
            "pytest",
            "pytest-xdist>=3.8",
            "ruff",
            "types-openpyxl",
            "types-psutil",
            "types-PyYAML",
            "types-requests",
            "types-tqdm",
        ],
    },
    entry_points={
        "console_scripts": [
            "loraga = loraga.cli:main",
            "loraga-init = loraga.init:main",
            "loraga-sft = trainer.sft:main",
            "loraga-grpo = trainer.grpo:main",
            "loraga-ppo = trainer.ppo:main",
            "loraga-check = trainer.check.command:main",
            "loraga-export = loraga.export.command:main",
            "loraga-generate = loraga.generate:main",
            "loraga-prepare = loraga.prepare:main",
            "loraga-preview = loraga.preview:main",
        ]
    },
)
