package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/goccy/go-json"
	"github.com/klauspost/compress/s2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	heldCheckpointPrefix = heldPrefix + "checkpoint."
	heldOwedPrefix       = heldPrefix + "owed."
	// bytesPerPart keeps a message under the stock payload limit, even in base64.
	bytesPerPart = 512 << 10
	// maxOwedBytes bounds what a damaged checkpoint can make a dispatcher allocate.
	maxOwedBytes = 1 << 30
)

// storedCheckpoint is a checkpoint's message. Its owed keys are JSON, compressed with S2. What does not
// fit is in other messages, which are written first and have subjects of their own. So the checkpoint
// is replaced in one step.
type storedCheckpoint struct {
	protocol.Checkpoint
	// The keys are Owed, followed by the content of each subject in Parts.
	Owed  []byte   `json:"owed,omitempty"`
	Parts []string `json:"parts,omitempty"`
}

func heldCheckpointSubject(controller string) string { return heldCheckpointPrefix + token(controller) }
func heldOwedSubjects(controller string) string      { return heldOwedPrefix + token(controller) + ".>" }

func writeCheckpoint(ctx context.Context, js jetstream.JetStream, stream jetstream.Stream, checkpoint *protocol.Checkpoint) error {
	stored := storedCheckpoint{Checkpoint: *checkpoint}
	var firstPart uint64
	if len(checkpoint.Owed) > 0 {
		keys, err := json.Marshal(checkpoint.Owed)
		if err != nil {
			return err
		}
		parts := slices.Collect(slices.Chunk(s2.Encode(nil, keys), bytesPerPart))
		stored.Owed = parts[0]
		for _, part := range parts[1:] {
			subject := heldOwedPrefix + token(checkpoint.Controller) + "." + rand.Text()
			ack, err := js.Publish(ctx, subject, part)
			if err != nil {
				return err
			}
			if firstPart == 0 {
				firstPart = ack.Sequence
			}
			stored.Parts = append(stored.Parts, subject)
		}
	}
	subject := heldCheckpointSubject(checkpoint.Controller)
	_, err := js.Publish(ctx, subject, protocol.Encode(stored))
	if errors.Is(err, nats.ErrMaxPayload) {
		// Trying again would hold up every other controller's records. This one gets a resync from the next leader.
		return stream.Purge(ctx, jetstream.WithPurgeSubject(subject))
	}
	if err != nil || firstPart == 0 {
		return err
	}
	// A small checkpoint leaves the last large one's parts where they are, to spare it this request.
	return stream.Purge(ctx, jetstream.WithPurgeSubject(heldOwedSubjects(checkpoint.Controller)), jetstream.WithPurgeSequence(firstPart))
}

// readOwed completes a checkpoint. Its error wraps protocol.ErrMalformed if trying again would not help.
func readOwed(ctx context.Context, stream jetstream.Stream, stored *storedCheckpoint) error {
	packed := stored.Owed
	for _, subject := range stored.Parts {
		part, err := stream.GetLastMsgForSubject(ctx, subject)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return fmt.Errorf("%w: %s is missing", protocol.ErrMalformed, subject)
		} else if err != nil {
			return err
		}
		packed = append(packed, part.Data...)
	}
	if len(packed) == 0 {
		return nil
	}
	if size, err := s2.DecodedLen(packed); err != nil || size > maxOwedBytes {
		return fmt.Errorf("%w: the owed keys have no plausible length", protocol.ErrMalformed)
	}
	keys, err := s2.Decode(nil, packed)
	if err == nil {
		err = json.Unmarshal(keys, &stored.Checkpoint.Owed)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", protocol.ErrMalformed, err)
	}
	return nil
}
