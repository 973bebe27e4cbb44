package crdchange

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
)

// step is a schema that an object passes through, as it is and as it would be. What an object
// already loses at a step is not the change's doing.
type step struct {
	before, after *version
	// readOnly marks a newly served version. It takes nothing from an object that it only shows.
	readOnly bool
}

func (s step) losses(o object) []finding {
	found := s.after.losses(o)
	if s.readOnly {
		found = slices.DeleteFunc(found, func(f finding) bool { return f.effect != mistyped })
	}
	if len(found) == 0 {
		return nil
	}
	return without(found, s.before.losses(o))
}

func (s step) violations(ctx context.Context, o object) []finding {
	found := s.after.violations(ctx, o)
	if len(found) == 0 {
		return nil
	}
	return without(found, s.before.violations(ctx, o))
}

// stepsFor returns the changed steps that matter to objects as the live version v shows them.
func stepsFor(v *version, before, after *compiled) []step {
	var steps []step
	add := func(s step) {
		if s.after != nil && !slices.Contains(steps, s) && !s.before.sameSchema(s.after) {
			steps = append(steps, s)
		}
	}
	if v.stored || after.serves(v.Name) {
		add(step{before: v, after: after.version(v.Name)})
	}
	if !before.webhook {
		// An object is pruned by the version that it is stored in, and no API tells which that is.
		for _, stored := range before.versions {
			if stored.stored {
				add(step{before: stored, after: after.version(stored.Name)})
			}
		}
	}
	if after.webhook || (before.webhook && !v.stored) {
		return steps
	}

	// With no webhook an object is only relabelled, so its next write must fit the storage version.
	if before.webhook || (v.stored && !after.serves(v.Name)) {
		// Until now a webhook, or v itself, has shown what the storage version has no place for.
		add(step{before: v, after: after.storage})
	} else {
		add(step{before: before.storage, after: after.storage})
	}
	for _, shown := range after.versions {
		if shown.Served && (before.webhook || !before.serves(shown.Name)) {
			add(step{before: v, after: shown, readOnly: true})
		}
	}
	return steps
}

type rewriteFunc = func(*unstructured.Unstructured) *unstructured.Unstructured

// objectsJudge gathers what a change does to the stored objects.
type objectsJudge struct {
	objects       dynamic.Interface
	before, after *compiled
	rewritten     rewriteFunc
	lost, invalid tally
	// unknown holds the losses that could not be ruled out, and unchecked says why validation was left out.
	unknown   []string
	unchecked error
}

func judgeObjects(ctx context.Context, objects dynamic.Interface, before, after *compiled, rewritten rewriteFunc) (losses, warnings []string) {
	j := &objectsJudge{objects: objects, before: before, after: after, rewritten: rewritten, lost: tally{}, invalid: tally{}}
	for _, v := range before.versions {
		steps := stepsFor(v, before, after)
		if len(steps) == 0 {
			continue
		}
		if err := j.check(ctx, v, steps); err != nil {
			j.assumeTheWorst(v, steps, err)
		}
	}
	if before.webhook && !after.webhook {
		j.checkRelabelling(ctx)
	}

	if invalid := j.invalid.describe(); len(invalid) > 0 {
		warnings = append(warnings, Summarize(invalid))
	}
	if j.unchecked != nil {
		warnings = append(warnings, "not validated: "+j.unchecked.Error())
	}
	return slices.Concat(j.lost.describe(), j.unknown), warnings
}

// check takes each object, as v shows it, through the steps.
func (j *objectsJudge) check(ctx context.Context, v *version, steps []step) error {
	if !v.Served {
		if len(j.unseenLosses(v, steps)) == 0 {
			return nil
		}
		return j.checkUnserved(ctx, v)
	}
	lost, invalid := tally{}, tally{}
	defer j.lost.merge(lost)
	defer j.invalid.merge(invalid)
	for o, err := range list(ctx, j.objects, j.before.crd, v.Name, pageSize) {
		if err != nil {
			return err
		}
		if j.rewritten != nil {
			rewritten := j.rewritten(&unstructured.Unstructured{Object: o})
			if rewritten == nil {
				continue
			}
			o = rewritten.Object
		}
		for _, s := range steps {
			lost.add(nameOf(o), s.after.Name, s.losses(o))
			// Another version that is served already is validated when its own turn comes.
			if s.after.Served && (s.after.Name == v.Name || !j.before.serves(s.after.Name)) {
				invalid.add(nameOf(o), s.after.Name, s.violations(ctx, o))
			}
		}
	}
	return nil
}

// checkUnserved fails if objects may be stored in v, where they cannot be read.
func (j *objectsJudge) checkUnserved(ctx context.Context, v *version) error {
	if !v.stored {
		return nil
	}
	if name, err := AnyObject(ctx, j.objects, j.before.crd); err != nil || name == "" {
		return err
	}
	return fmt.Errorf("%w in %s, which is in status.storedVersions but is not served", ErrUnreadable, v.Name)
}

// assumeTheWorst takes every object that v allows through the steps, in place of the real ones.
func (j *objectsJudge) assumeTheWorst(v *version, steps []step, cause error) {
	possible := j.unseenLosses(v, steps)
	switch {
	case len(possible) > 0:
		j.cannotRuleOut(slices.Concat([]string{cause.Error()}, possible)...)
	case v.Served || !errors.Is(cause, ErrUnreadable):
		j.unchecked = cause
	}
}

// unseenLosses describes what any object that v allows could lose in the steps. It leaves out what
// the check of another version would find in the real objects.
func (j *objectsJudge) unseenLosses(v *version, steps []step) []string {
	var shownIn *version
	if !v.Served && !j.before.webhook {
		shownIn = j.before.version(ListVersion(j.before.crd))
	}
	var possible []string
	for _, s := range steps {
		var found []finding
		for _, o := range possibleObjects(v, s.after) {
			lost := s.losses(o)
			if shownIn != nil {
				lost = without(lost, s.losses(shownIn.read(o)))
			}
			found = append(found, lost...)
		}
		for _, f := range generalize(found) {
			possible = append(possible, f.describe(s.after.Name)+" in any object that has it")
		}
	}
	return possible
}

func (j *objectsJudge) cannotRuleOut(texts ...string) {
	for _, text := range texts {
		if !slices.Contains(j.unknown, text) {
			j.unknown = append(j.unknown, text)
		}
	}
}
