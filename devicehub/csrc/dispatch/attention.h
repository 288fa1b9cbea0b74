// Which form scaled_dot_product_attention takes on the device.
#pragma once

namespace devicehub {

void install_attention();

}  // namespace devicehub
