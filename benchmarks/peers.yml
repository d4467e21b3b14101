# What `make bench` compares d2ext with. Ultralytics is AGPL: a peer, and never a dependency.
name: d2ext-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - mmcv=2.2.0=cpu*
  - mmengine=0.10.7
  - pytorch=2.10.*=cpu* # as in environment.yml, so that both sides have the same kernels
  - torchvision=0.25
  - numpy=2.2 # the newest that the OpenCV wheels take
  - pycocotools=2.0.11
  - scipy=1.17
  - shapely=2.1
  - timm=1.0.27
  - pip
  - setuptools<80 # MMEngine imports pkg_resources
  - pip:
      - dotadevkit==1.3.0
      - onedl-mmdetection==3.5.1
      - onedl-mmrotate==1.2.1
      - sahi==0.12.8
      - ultralytics==8.4.190
      # The peers ask for three builds of OpenCV, which unpack over each other.
      - opencv-contrib-python==4.12.0.88
      - opencv-python==4.12.0.88
      - opencv-python-headless==4.12.0.88
