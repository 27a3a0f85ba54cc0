"""The recipe of an image-level classifier."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from monai_bundle.diagnoses import Diagnosis


class ClassifierRecipe(BaseModel):
    """How one member of the classifier ensemble is trained."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    classifier: str = Field(pattern=r"^[a-z0-9-]+$", description="The member's name. It replaces one of that name.")
    seed: int = Field(0, description="Seeds the heads, the batches and the augmentation.")
    architecture: str = Field("efficientnet_b0", description="The backbone's name in timm; one of the EfficientNets.")
    pretrained: str = Field(
        "timm/tf_efficientnet_b0.ns_jft_in1k",
        description="The Hugging Face model or .safetensors file that the backbone starts from; empty for none.",
    )
    around: Literal["field", "disc"] = Field("field", description="What the square input is cropped to.")
    size: int = Field(512, multiple_of=32, ge=32, description="The side of the input, in pixels.")
    labels: tuple[Diagnosis, ...] = Field(min_length=1, description="The image-level labels that are learnt.")
    data: dict[str, PositiveFloat] = Field(description="The sampling weight of one photograph of each data set.")
    oversampled: dict[Diagnosis, PositiveFloat] = Field(
        {}, description="Multiplies that weight where a label is positive."
    )
    missing_label_weight: float = Field(
        0.1, ge=0, description="A label that a data set lacks is a negative of this weight, against camera shortcuts."
    )
    steps: PositiveInt = Field(description="Optimiser steps.")
    batch_size: int = Field(32, ge=2, description="Photographs in a step.")
    degraded_count: int = Field(1, ge=0, description="Photographs in a step that are made ungradable.")
    learning_rate: PositiveFloat = Field(7e-4, description="AdamW's peak rate.")
    weight_decay: float = Field(0.05, ge=0, description="AdamW's weight decay.")
    drop_path_rate: float = Field(0.2, ge=0, lt=1, description="Stochastic depth of the backbone.")
    max_rotation_degrees: float = Field(180, description="The limit of the random rotation.")
    frozen_stage_count: int = Field(
        0, ge=0, description="The backbone's first stages that are not trained, with its stem. That saves CPU time."
    )
    head_steps: int = Field(
        0, ge=0, description="Further steps for the head alone, on the features of all photographs. For a short run."
    )
    swa_start: float = Field(0.7, gt=0, lt=1, description="The fraction of the run after which SWAG is collected.")
    sample_count: int = Field(8, ge=2, multiple_of=2, description="SWAG samples of the head, in antithetic pairs.")
