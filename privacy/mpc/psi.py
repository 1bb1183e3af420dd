"""Private set intersection (PSI) of IDs, between one receiver and one or more senders.

1. The receiver runs an oblivious pseudorandom function (OPRF) with each sender (Pinkas, Rosulek,
   Trieu and Yanai, 2019). The sender can evaluate the function on any ID. The receiver obtains its
   outputs for the receiver's own IDs only, without revealing them.
2. Each sender sends an oblivious key-value store (OKVS) that maps its IDs to their OPRF outputs.
   In multi-party mode, it first XORs each output with a share of zero. The shares cancel only for
   IDs that every sender has (Kolesnikov, Matania, Pinkas, Rosulek and Trieu, 2017).
3. The receiver decodes each OKVS at its own IDs, and returns the OPRF outputs that match.

In pairwise mode, the receiver learns its intersection with each sender, and each sender learns its
intersection with the receiver. In multi-party mode, they learn only the intersection of all sets.
The receiver also knows every set's size, and the senders know the size of the receiver's set.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ...communication.links import Links
from ...communication.messages import ArraySpec, Message, MessageSpec
from .key_agreement import derive_key
from .oblivious_transfer import (
    BASE_TRANSFER_COUNT,
    ROW_HASH_WORD_COUNT,
    BaseTransferReceiver,
    Seeds,
    derive_private_key,
    derive_sender_seeds,
    encode_public_x,
    extend_as_receiver,
    extend_as_sender,
    hash_rows,
    hash_rows_to_seeds,
    unpack_bits,
)
from .okvs import OkvsLayout, compute_slot_count, compute_slot_indices, decode_okvs, evaluate_prf
from .pairwise_masks import PairwiseMasks
from .prg import WORD_BITS, WORD_BYTES, generate_random_words
from .secure_channel import SecureChannel

# The 512-bit pseudorandom codewords of two IDs differ in at least 128 bits. To evaluate the OPRF on
# another ID, the receiver would have to guess the sender's choice bits at those positions.
CODEWORD_WORD_COUNT = 8
# The number of uint64 words that hold one bit for each base OT.
BASE_TRANSFER_WORD_COUNT = BASE_TRANSFER_COUNT // WORD_BITS
# The number of uint64 words in the hash of an ID, and in an output of `evaluate_prf`.
KEY_WORD_COUNT = 2
# The number of OKVS slots per round of OT extension, divided among the participants.
BATCH_SLOT_COUNT = 2**18
# The rounds besides OT extension: two for the OT seeds, one for the OKVS and one for the result.
FIXED_ROUND_COUNT = 4
PSI_STEP = "matching"


def hash_ids(ids: Collection[str]) -> np.ndarray:
    """Return a 128-bit hash of each of `ids`, as uint64 of shape `(id_count, 2)`.

    The hashes are unkeyed and open to a dictionary attack, so they must never be sent.
    """
    digest_bytes = WORD_BYTES * KEY_WORD_COUNT
    digests = [
        hashlib.blake2b(identifier.encode(), digest_size=digest_bytes).digest()
        for identifier in ids
    ]
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, KEY_WORD_COUNT)


class PrivateSetIntersection:
    """One peer's side of one PSI execution. Another execution needs new `masks` and `entropy`.

    Args:
        links: This peer's links.
        secure_channel: The channel for all messages of the protocol.
        masks: The pairwise seeds, from which the senders derive their shares of zero.
        entropy: This peer's secret seed.
        receiver_index: The index of the peer that is the PSI receiver.
        set_sizes: The number of IDs of each participant, by peer index. All other peers only relay
            messages. Only the receiver reads the sizes of the senders' sets.
        report_progress: Called before each round with the completed fraction, from 0 to 1.
        padded_id_count: If given, messages are padded so that their lengths reveal to a relay
            neither the size of an intersection nor, up to this count, the size of a sender's set.
    """

    def __init__(
        self,
        links: Links,
        secure_channel: SecureChannel,
        masks: PairwiseMasks,
        entropy: bytes,
        receiver_index: int,
        set_sizes: Mapping[int, int],
        report_progress: Callable[[float], None],
        padded_id_count: int | None = None,
    ) -> None:
        self.links = links
        self.secure_channel = secure_channel
        self.masks = masks
        self.entropy = entropy
        self.receiver_index = receiver_index
        self.set_sizes = set_sizes
        self.report_progress = report_progress
        self._senders = [peer for peer in set_sizes if peer != receiver_index]

        # The payload sizes to which the OKVS and the result are padded, or None for no padding.
        self._table_bytes: int | None = None
        self._intersection_bytes: int | None = None
        if padded_id_count is not None:
            slot_bytes = WORD_BYTES * ROW_HASH_WORD_COUNT
            self._table_bytes = slot_bytes * compute_slot_count(padded_id_count)
            self._intersection_bytes = WORD_BYTES * set_sizes[receiver_index]

        # OT extension needs a multiple of 64 rows in each batch.
        batch_size = WORD_BITS * (BATCH_SLOT_COUNT // WORD_BITS // len(set_sizes))
        batch_starts = range(0, compute_slot_count(set_sizes[receiver_index]), batch_size)
        self._batches = [slice(start, start + batch_size) for start in batch_starts]
        self._round_count = len(self._batches) + FIXED_ROUND_COUNT
        self._completed_round_count = 0

    async def compute_intersections(
        self, keys: np.ndarray, is_multiparty: bool
    ) -> dict[int, np.ndarray]:
        """Run the protocol. All peers must call this together, including those that only relay.

        Args:
            keys: This peer's distinct IDs, hashed with `hash_ids`.
            is_multiparty: Whether to intersect the sets of all participants, instead of the
                receiver's set with each sender's set separately.

        Returns:
            Boolean masks of shape `(len(keys),)` that select the intersection, by sender index. The
            receiver gets the masks of all senders, a sender gets its own, and a relay gets none.
        """
        peer_index = self.links.peer_index
        if not self._senders:
            return {}
        if peer_index == self.receiver_index:
            return await self._run_receiver(keys, is_multiparty)
        if peer_index in self._senders:
            return {peer_index: await self._run_sender(keys, is_multiparty)}
        for _ in range(self._round_count):
            await self._run_round({}, {})
        return {}

    async def _run_receiver(self, keys: np.ndarray, is_multiparty: bool) -> dict[int, np.ndarray]:
        """Return the intersection mask over `keys` for each sender, and send each its matches."""
        oprf_outputs = await self._evaluate_oprf_as_receiver(keys)
        residuals = await self._receive_residuals(keys, oprf_outputs)
        if is_multiparty:
            combined_residual: np.ndarray = np.bitwise_xor.reduce(list(residuals.values()))
            residuals = dict.fromkeys(residuals, combined_residual)
        match_masks = {
            sender: (residual[:, 0] | residual[:, 1]) == 0 for sender, residual in residuals.items()
        }
        # The first word of an output identifies a match. Sorting hides the order of the rows.
        matches = {
            sender: {"found": np.sort(oprf_outputs[sender][match_masks[sender], 0])}
            for sender in self._senders
        }
        await self._run_round(matches, {}, self._intersection_bytes)
        return match_masks

    async def _run_sender(self, keys: np.ndarray, is_multiparty: bool) -> np.ndarray:
        """Send the OKVS of `keys` to the receiver, and return the intersection mask over `keys`."""
        oprf_outputs = await self._evaluate_oprf_as_sender(keys)
        values = oprf_outputs.copy()
        if is_multiparty:
            for other_sender in self._senders:
                if other_sender != self.links.peer_index:
                    values ^= evaluate_prf(keys, self.masks.seeds[other_sender], "share of zero")

        layout = OkvsLayout.from_keys(keys, self.entropy)
        table_shape = (compute_slot_count(len(keys)), ROW_HASH_WORD_COUNT)
        table = generate_random_words(derive_key(self.entropy, "table"), table_shape).copy()
        layout.encode_values(values, table)
        outgoing = {self.receiver_index: {"salt": layout.salt, "table": table}}
        await self._run_round(outgoing, {}, self._table_bytes)

        message = await self._receive_from_receiver(
            {"found": _make_uint64_spec(None)}, self._intersection_bytes
        )
        match_mask = np.isin(oprf_outputs[:, 0], message["found"], assume_unique=True)
        if match_mask.sum() != len(message["found"]):
            raise self.links.make_message_error(
                self.receiver_index, PSI_STEP, "its intersection has IDs that this peer lacks"
            )
        return match_mask

    async def _receive_residuals(
        self, keys: np.ndarray, oprf_outputs: Mapping[int, np.ndarray]
    ) -> dict[int, np.ndarray]:
        """Receive each sender's OKVS, and return its values at `keys` XOR the `oprf_outputs`.

        For a key that the sender has, the residual is zero or, in multi-party mode, the sender's
        share of zero. For any other key it is pseudorandom.
        """
        expected_specs = {}
        for sender in self._senders:
            slot_count = compute_slot_count(self.set_sizes[sender])
            table_spec = _make_uint64_spec(slot_count, ROW_HASH_WORD_COUNT)
            expected_specs[sender] = {"salt": bytes, "table": table_spec}
        received = await self._run_round({}, expected_specs, self._table_bytes)
        residuals = {}
        for sender, message in received.items():
            slot_indices = compute_slot_indices(keys, message["salt"], len(message["table"]))
            residuals[sender] = oprf_outputs[sender] ^ decode_okvs(message["table"], slot_indices)
        return residuals

    async def _evaluate_oprf_as_receiver(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """Return the outputs `(key_count, 2)` of each sender's OPRF on `keys`, by sender index.

        The PSI receiver is the OT sender here. Its secret input is an OKVS of its keys' codewords.
        """
        layout = OkvsLayout.from_keys(keys, self.entropy)
        seed_pairs = await self._establish_seed_pairs(layout.salt)
        codeword_table = np.zeros((compute_slot_count(len(keys)), CODEWORD_WORD_COUNT), np.uint64)
        layout.encode_values(_compute_codewords(keys, layout.salt), codeword_table)

        ot_matrices = {sender: np.empty_like(codeword_table) for sender in self._senders}
        for batch_index, batch in enumerate(self._batches):
            outgoing = {}
            for sender in self._senders:
                ot_matrices[sender][batch], correction = extend_as_sender(
                    seed_pairs[sender], codeword_table[batch], batch_index
                )
                outgoing[sender] = {"masked": correction}
            await self._run_round(outgoing, {})
        return {
            sender: hash_rows(keys, decode_okvs(ot_matrices.pop(sender), layout.slot_indices))
            for sender in self._senders
        }

    async def _evaluate_oprf_as_sender(self, keys: np.ndarray) -> np.ndarray:
        """Return the outputs `(key_count, 2)` of this sender's OPRF on `keys`.

        The PSI sender is the OT receiver here. Its choice bits and OT matrix are the OPRF key.
        """
        choices = generate_random_words(derive_key(self.entropy, "choices"), (CODEWORD_WORD_COUNT,))
        seeds, salt = await self._establish_chosen_seeds(choices)
        slot_count = compute_slot_count(self.set_sizes[self.receiver_index])
        ot_matrix = np.empty((slot_count, CODEWORD_WORD_COUNT), np.uint64)
        for batch_index, batch in enumerate(self._batches):
            message = await self._receive_from_receiver({"masked": ot_matrix[batch]})
            ot_matrix[batch] = extend_as_receiver(seeds, choices, message["masked"], batch_index)
        # For a key of the receiver, the codeword cancels the one that is encoded in `ot_matrix`.
        rows = decode_okvs(ot_matrix, compute_slot_indices(keys, salt, slot_count))
        rows ^= _compute_codewords(keys, salt) & choices
        return hash_rows(keys, rows)

    async def _establish_seed_pairs(self, salt: bytes) -> dict[int, tuple[Seeds, Seeds]]:
        """Run one random oblivious transfer (OT) per codeword bit with each PSI sender.

        Returns the seeds for choice 0 and the seeds for choice 1, by sender index. The OTs are
        extended from 128 base OTs with the roles reversed. The first message also carries the
        `salt` of the receiver's OKVS.
        """
        choices = {}
        base_receivers = {}
        outgoing = {}
        for sender in self._senders:
            secret = derive_key(self.entropy, f"guest {sender}")
            choices[sender] = generate_random_words(secret, (BASE_TRANSFER_WORD_COUNT,))
            base_receivers[sender] = BaseTransferReceiver(choices[sender], secret)
            outgoing[sender] = {"pairs": base_receivers[sender].masked_key_pairs, "salt": salt}
        await self._run_round(outgoing, {})

        spec = {
            "key": bytes,
            "masked": _make_uint64_spec(WORD_BITS * CODEWORD_WORD_COUNT, BASE_TRANSFER_WORD_COUNT),
        }
        received = await self._run_round({}, dict.fromkeys(self._senders, spec))
        seed_pairs = {}
        for sender, message in received.items():
            try:
                base_seeds = base_receivers[sender].derive_seeds(message["key"])
            except ValueError as error:
                raise self.links.make_message_error(sender, PSI_STEP, error) from None
            rows = extend_as_receiver(base_seeds, choices[sender], message["masked"], batch_index=0)
            seed_pairs[sender] = (
                hash_rows_to_seeds(rows),
                hash_rows_to_seeds(rows ^ choices[sender]),
            )
        return seed_pairs

    async def _establish_chosen_seeds(self, choices: np.ndarray) -> tuple[Seeds, bytes]:
        """Run the PSI sender's side of `_establish_seed_pairs`.

        Returns the seed that each bit of `choices` selects, and the salt of the receiver's OKVS.
        """
        message = await self._receive_from_receiver(
            {"pairs": list[tuple[bytes, bytes]], "salt": bytes}
        )
        private_key = derive_private_key(self.entropy, "transfers")
        try:
            base_seeds = derive_sender_seeds(private_key, message["pairs"])
        except ValueError as error:
            raise self.links.make_message_error(self.receiver_index, PSI_STEP, error) from None
        # Row i repeats choice bit i in all 128 columns. Negating 1 sets all bits of a word.
        choice_words = -unpack_bits(choices).astype(np.uint64)
        choice_matrix = np.tile(choice_words[:, None], BASE_TRANSFER_WORD_COUNT)
        rows, correction = extend_as_sender(base_seeds, choice_matrix, batch_index=0)
        reply = {"key": encode_public_x(private_key), "masked": correction}
        await self._run_round({self.receiver_index: reply}, {})
        return hash_rows_to_seeds(rows), message["salt"]

    async def _receive_from_receiver(
        self, spec: MessageSpec, payload_bytes: int | None = None
    ) -> Message:
        """Run a round in which this sender only waits for a message from the PSI receiver."""
        received = await self._run_round({}, {self.receiver_index: spec}, payload_bytes)
        return received[self.receiver_index]

    async def _run_round(
        self,
        outgoing: Mapping[int, Message],
        expected_specs: Mapping[int, MessageSpec],
        payload_bytes: int | None = None,
    ) -> dict[int, Message]:
        """Report progress, and exchange one round of messages, padded to `payload_bytes` if set."""
        self.report_progress(self._completed_round_count / self._round_count)
        self._completed_round_count += 1
        return await self.secure_channel.exchange_padded_messages(
            PSI_STEP, outgoing, expected_specs, payload_bytes
        )


def _compute_codewords(keys: np.ndarray, salt: bytes) -> np.ndarray:
    """Return the pseudorandom codeword of each key, as uint64 `(key_count, 8)`."""
    block_count = CODEWORD_WORD_COUNT // KEY_WORD_COUNT
    return np.hstack([evaluate_prf(keys, salt, f"code {index}") for index in range(block_count)])


def _make_uint64_spec(*shape: int | None) -> ArraySpec:
    return ArraySpec(shape, np.uint64)
