package run

import (
	"cmp"
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// A resync lists the Secrets of a page, rather than ask for each, if it lacks at least one in this many.
const secretsPerListed = 20

// withSecretBodies puts bodies in place of the outlines that the watcher has of Secrets, so that their
// changes can be presented as any others. It leaves out the changes that can wake nothing, without
// asking for their bodies, and those whose bodies it fails to get.
func (p *presenter) withSecretBodies(ctx context.Context, changes []change) (complete []change, err error) {
	if !p.kind.IsSecret() || (!p.source.HasUserCode() && !p.scope.needsBody) {
		return changes, nil
	}
	var wanted []change
	var scanned []document.Document
	for _, c := range changes {
		if !p.outlinesConcern(&c) {
			continue
		}
		wanted = append(wanted, c)
		if c.cause.Resync && p.needsBody(c.after) {
			scanned = append(scanned, c.after)
		}
	}
	listed := p.client.SecretsOfPage(ctx, p.kind, scanned, max(2, len(changes)/secretsPerListed))
	for _, c := range wanted {
		if body, found := listed[c.summary.Object.Key]; found {
			c.after = body
		} else if fetchErr := p.fetchBodies(ctx, &c); fetchErr != nil {
			err = errors.Join(err, fetchErr)
			continue
		}
		complete = append(complete, c)
	}
	return complete, err
}

// outlinesConcern reports whether a change may wake a key, as far as its outlines tell.
func (p *presenter) outlinesConcern(c *change) bool {
	judged := *c
	if !p.confine(&judged, p.scope.inWatcher) || (p.source.Role == protocol.Owns && len(p.wakesByRole(&judged)) == 0) {
		return false
	}
	c.before, c.summary = judged.before, judged.summary
	return true
}

// needsBody is false for an outline that is out of scope, or has all that the source looks at.
func (p *presenter) needsBody(outline document.Document) bool {
	return outline != "" && p.scope.inWatcher.Matches(outline) && (!p.outlineWillDo() || outline.LacksAnnotations())
}

// outlineWillDo reports whether the source can do without the right to read Secrets.
func (p *presenter) outlineWillDo() bool {
	_, metadataOnly := p.source.Prototype.(*metav1.PartialObjectMetadata)
	return metadataOnly && !p.scope.needsBody
}

// fetchBodies marks a change as outlined if its old body is out of reach, as the watcher does for other kinds.
func (p *presenter) fetchBodies(ctx context.Context, c *change) error {
	before, after := c.before, c.after
	if !c.outlined && p.needsBody(before) {
		body, err := p.client.SecretBefore(ctx, p.kind, before, after)
		if err != nil {
			return err
		}
		c.before, c.outlined = cmp.Or(body, before), body == ""
	}
	if after == "" {
		p.client.ForgetSecret(before)
	}
	if !p.needsBody(after) {
		return nil
	}
	body, err := p.client.SecretAfter(ctx, p.kind, after)
	switch {
	case apierrors.IsForbidden(err) && p.outlineWillDo():
		c.outlined = before != "" // No predicate can tell whether an annotation has changed.
	case err != nil:
		return err
	case body == "": // It has been deleted since, so its outline is all that is left.
	case p.scope.inWatcher.Matches(body) && !p.scope.whole.Matches(body) && body.Summary().UID == after.Summary().UID:
		c.before, c.after = "", "" // Its type rules it out. A type never changes, so it never was in scope.
	default:
		c.after = body
	}
	return nil
}
