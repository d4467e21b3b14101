"""Maps the project folders to importable packages. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

package_dir = {
    "d2ext": "d2ext",
    "pwood": "projects/PWOOD/pwood",
    "ssopdet": "projects/SSOPDet/ssopdet",
    "d2ext_configs": "configs",
}
subpackages = [
    f"{name}.{subpackage}"
    for name, folder in package_dir.items()
    for subpackage in find_namespace_packages(folder, exclude=["*__pycache__"])
]

setup(
    package_dir=package_dir,
    packages=[*package_dir, *subpackages],
    package_data={"": ["py.typed"]},
)
