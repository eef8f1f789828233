"""How the bitstream is built and tested."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nearfab.core.settings.section import Section

CameraName = Literal["ov7670", "hm01b0"]


class DeviceSettings(Section):
    camera: CameraName | None = None
    """A sensor on the board's header, whose frames are answered with no host. hm01b0 is grey."""
    max_camera_loss: float = Field(default=1, ge=0, le=100)
    """Points of accuracy that test images may lose on their way through the camera's scaler."""
    host: Literal["uart", "spi"] = "uart"
    """The port that a host sends images to."""
    baud: PositiveInt | None = None
    """The serial link's rate. The default is the fastest that the board and the clock allow."""
    max_clock_mhz: PositiveFloat | None = None
    """Keep the clock at or under this, however fast the routed design could run."""
    router_seed: int = Field(default=1, ge=0, lt=2**30)
    """The first seed for placement and routing."""
    router_tries: PositiveInt = 3
    """How many seeds to try when routing fails or the clock falls short. The best one is kept."""
    images: PositiveInt | None = None
    """Test images for device-test. The default is up to 100 if simulated, and all on a board."""
    timeout_seconds: PositiveFloat = 4
    """Give up on a board that has not answered for this long, beyond the time an image needs."""
