#include "server/metrics/vllm_names.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

constexpr std::pair<const char*, const char*> kNames[] = {
    {"nibble_requests_running", "vllm:num_requests_running"},
    {"nibble_requests_waiting", "vllm:num_requests_waiting"},
    {"nibble_kv_cache_usage_ratio", "vllm:kv_cache_usage_perc"},
    {"nibble_kv_cache_info", "vllm:cache_config_info"},
    {"nibble_prompt_tokens_total", "vllm:prompt_tokens_total"},
    {"nibble_prompt_tokens_total", "vllm:prefix_cache_queries_total"},
    {"nibble_cached_tokens_total", "vllm:prefix_cache_hits_total"},
    {"nibble_generated_tokens_total", "vllm:generation_tokens_total"},
    {"nibble_drafts_total", "vllm:spec_decode_num_drafts_total"},
    {"nibble_draft_tokens_total", "vllm:spec_decode_num_draft_tokens_total"},
    {"nibble_draft_accepted_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"},
    {"nibble_preemptions_total", "vllm:num_preemptions_total"},
    {"nibble_time_to_first_token_seconds", "vllm:time_to_first_token_seconds"},
    {"nibble_inter_token_seconds", "vllm:inter_token_latency_seconds"},
    {"nibble_request_duration_seconds", "vllm:e2e_request_latency_seconds"},
    {"nibble_queue_seconds", "vllm:request_queue_time_seconds"},
};

}  // namespace

void AddVllmNames(std::vector<prometheus::MetricFamily>& families) {
  for (const auto& [ours, theirs] : kNames) {
    const auto found = std::ranges::find(families, ours, &prometheus::MetricFamily::name);
    NIBBLE_CHECK(found != families.end());
    prometheus::MetricFamily copy = *found;
    copy.name = theirs;
    families.push_back(std::move(copy));
  }
}

}  // namespace nibble
