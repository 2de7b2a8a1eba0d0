#pragma once

#include <prometheus/metric_family.h>

#include <vector>

namespace nibble {

// Adds a copy of each family that gateways and dashboards know by a name of vLLM's.
void AddVllmNames(std::vector<prometheus::MetricFamily>& families);

}  // namespace nibble
