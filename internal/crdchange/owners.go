package crdchange

import "github.com/crdbus/crdbus/internal/crdowners"

// judgeOwners returns what the copies of all owners but the author would lose.
func judgeOwners(before, after *compiled, author string) (losses, warnings []string, err error) {
	record, err := crdowners.Read(before.crd)
	if err != nil || record == nil {
		return nil, nil, err
	}
	var distinct []Gap
	owners := map[Gap][]string{}
	for _, owner := range record.Others(author) {
		gaps, err := ownerGaps(record, owner, before, after)
		if err != nil {
			return nil, nil, err
		}
		for _, gap := range gaps {
			if owners[gap] == nil {
				distinct = append(distinct, gap)
			}
			owners[gap] = append(owners[gap], owner)
		}
	}
	for _, gap := range distinct {
		text := gap.Text + " for owner " + someNames(owners[gap], len(owners[gap]))
		if gap.Kind == MovedStatus {
			// The field stays, and so does what is stored in it.
			warnings = append(warnings, text)
		} else {
			losses = append(losses, text)
		}
	}
	return losses, warnings, nil
}

func ownerGaps(record *crdowners.Record, owner string, before, after *compiled) ([]Gap, error) {
	outlines, err := record.Copy(owner, before.crd)
	if err != nil {
		return nil, err
	}
	var gaps []Gap
	for _, outline := range outlines {
		v, err := compileVersion(outline)
		if err != nil {
			return nil, err
		}
		if before.webhook && !after.webhook && after.serves(v.Name) && !after.version(v.Name).Storage {
			gaps = append(gaps, Gap{MissingVersion, v.Name + " would have no conversion webhook"})
		}
		gaps = append(gaps, newGaps(v, before, after)...)
	}
	return gaps, nil
}
