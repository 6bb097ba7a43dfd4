# conda env create -f environment.yml && conda activate labkit && labkit lab
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.15
  - pytorch-cpu>=2.11  # With an NVIDIA GPU: pytorch-gpu
  - numpy>=1.26
  - pandas>=2.2
  - matplotlib-base>=3.8
  - psutil>=5.9
  - nvidia-ml-py>=12.535
  - filelock>=3.13
  - tqdm>=4.66
  - typer>=0.15
  - rich>=13
  - jinja2>=3.1
  - msgspec>=0.19
  - cloudpickle>=3.0
  - pillow>=10
  - platformdirs>=4
  - jupyterlab>=4
  - ipywidgets>=8
  - ipykernel>=7.4
  - pip
  - pip:
      - -e .
