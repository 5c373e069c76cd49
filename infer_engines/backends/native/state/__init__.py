"""What a sequence keeps beside the paged KV cache: recurrent state, and the layers that paging cannot serve."""
