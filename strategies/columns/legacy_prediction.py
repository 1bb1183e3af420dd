"""Joint prediction with `auto` model shards of format version 1.

In that format, a guest stores only a feature map, and the label owner stores every peer's weights.
A guest's partial scores are therefore a secure product, which needs a dealer.
"""

from collections.abc import Sequence

import numpy as np

from ...models.vertical import ModelShard
from ...privacy.mpc.beaver import ProductEncoding
from .alignment import Alignment

# The bound on a sum of products. Feature rows and normalised weights both have norm at most 1.
MAX_PRODUCT_SUM = 2.0
# Prevents division by zero if all weights of an output are 0.
MIN_WEIGHT_NORM = 1e-300


async def sum_weighted_features(
    alignment: Alignment,
    shard: ModelShard,
    features: np.ndarray,
    feature_counts: Sequence[int],
    score_shape: tuple[int, int],
) -> np.ndarray:
    """Return the sum over peers of H_i w_i at the label owner, and an empty array elsewhere.

    Peer i has the features H_i, and the label owner has all the weights w_i. Only the label owner
    learns the sum. All peers call this together.

    Args:
        alignment: The result of ID matching.
        shard: This peer's model shard.
        features: This peer's H_i, `(row_count, feature_count)`. Each row has norm at most 1.
        feature_counts: Each peer's `feature_count`, by peer index.
        score_shape: The shape of the sum, `(row_count, output_count)`.
    """
    label_owner = alignment.label_owner
    multiplier = alignment.beaver_products
    encoding = ProductEncoding(MAX_PRODUCT_SUM)
    head = shard.head
    product_shapes = {
        (guest, label_owner): (feature_counts[guest], *score_shape)
        for guest in alignment.id_counts
        if guest != label_owner and feature_counts[guest]
    }
    if head is not None and head.weights:
        weights_by_pair = {pair: head.weights[pair[0]] for pair in product_shapes}
        weight_norms = sum(np.linalg.norm(weights, axis=0) for weights in weights_by_pair.values())
        weight_norms += MIN_WEIGHT_NORM
        factors = {
            pair: encoding.encode_factor(weights / weight_norms)
            for pair, weights in weights_by_pair.items()
        }
    else:
        weight_norms = 1.0
        factors = {(shard.peer_index, label_owner): encoding.encode_factor(features.T)}

    shares = await multiplier.compute_product_shares("score products", factors, product_shapes)
    shareholders = {
        member for pair in product_shapes for member in (*pair, multiplier.get_dealer(pair))
    }
    summed_shares = {label_owner: np.sum(list(shares.values()), axis=0)} if shares else {}
    total = await multiplier.reconstruct_sums(
        "scores", summed_shares, {label_owner: (shareholders, score_shape)}
    )
    if head is None or total is None:
        return np.zeros(0)
    local_scores = head.apply_weights(shard.peer_index, features)
    return local_scores + weight_norms * encoding.decode_product(total)
