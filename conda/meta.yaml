# conda build -c conda-forge conda
{% set source = load_file_regex(load_file="tdfunc/__init__.py", regex_pattern='__version__ = "(.+)"') %}

package:
  name: tdfunc
  version: {{ source.group(1) }}

source:
  git_url: ..

build:
  noarch: python
  number: 0
  script: python -m pip install . --no-deps --no-build-isolation

requirements:
  host:
    - python >=3.11
    - hatchling >=1.27
    - pip
  run:
    - python >=3.11
    - pytorch >=2.9
    - numpy >=2
    - optree >=0.17

test:
  source_files:
    - README.md
  commands:
    - python -m doctest README.md

about:
  summary: Immutable trees of batched tensors for PyTorch, with pure transforms and a mutable TensorDict on top
  license: MIT
  license_file: LICENSE
