"""The config keys under `data` that say how a data set is read. `evaluate` takes them as keyword arguments."""

from typing import Any, Literal, Self

import pydantic

from dem_jax.config.schema import DataConfig
from dem_jax.config.values import create_optional_field
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions

DATASET_KEYS = {"src_nodata", "src_unit", "stretch", "allow_split_overlap"}
_SOURCE_KEYS = {"src_nodata", "src_unit", "stretch", "src_resolution"}


class DatasetOptions(DataConfig, frozen=True):
    src_nodata: float | Literal["none"] | None = create_optional_field()
    """The untagged nodata value of the DEMs or images, or `none` to infer none."""
    src_unit: str | None = create_optional_field()
    """The height unit of DEMs or DSMs that declare none."""
    stretch: tuple[float, float] | Literal["none"] | None = create_optional_field()
    """`[min, max]`, the image values of black and white, or `none` for the range of the data type."""
    allow_split_overlap: bool = create_optional_field(False)
    """Whether to accept splits that cover the same ground."""

    @pydantic.field_validator(*_SOURCE_KEYS, mode="before", check_fields=False)
    @classmethod
    def _parse_source_option(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        key = str(info.field_name)
        return getattr(SourceOptions(**{key: value}), key)

    @classmethod
    def from_keywords(cls, **options: Any) -> Self:
        """Validate keyword arguments as config keys, and raise InputError for an invalid one."""
        try:
            return cls(**options)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from None

    def get_source_keys(self) -> dict[str, Any]:
        """Return the fields of `SourceOptions` that are set."""
        return self.model_dump(include=_SOURCE_KEYS)

    @property
    def source_options(self) -> SourceOptions:
        return SourceOptions(**self.get_source_keys())
